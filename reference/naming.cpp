#include "reference/naming.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace lockstep::reference {
namespace {

// A NaN beats nothing, and everything else beats it.
bool beats(long double a, long double b, bool maximise) {
  if (std::isnan(a)) return false;
  if (std::isnan(b)) return true;
  return maximise ? a > b : a < b;
}

std::string print(const NameField& field, long double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 512> text{};
  if (field.type == 'd') {
    std::snprintf(text.data(), text.size(), "%0*lld", field.digits, static_cast<long long>(value));
  } else {
    const std::string format = std::string("%.*") + field.type;
    std::snprintf(text.data(), text.size(), format.c_str(), field.digits, static_cast<double>(value));
  }
  return text.data();
}

}  // namespace

std::string template_text(const Naming& naming) {
  std::string text;
  for (const NameField& field : naming.fields) {
    text += field.before + "{" + field.key;
    if (field.type == 'd') {
      text += field.digits > 0 ? ":0" + std::to_string(field.digits) + "d" : ":d";
    } else if (field.type != 0) {
      text += ":." + std::to_string(field.digits) + field.type;
    }
    text += "}";
  }
  return text + naming.tail;
}

std::string name_of(const Naming& naming, const NamedValues& values) {
  std::string name;
  for (const NameField& field : naming.fields) {
    name += field.before + field.key + "=" + print(field, values.at(field.key));
  }
  return name + naming.tail;
}

NamedValues as_written(const Naming& naming, const NamedValues& values) {
  NamedValues written;
  for (const NameField& field : naming.fields) {
    const long double value = values.at(field.key);
    // From 1e15 on, lockstep writes a value in its shortest exact form, whatever the format.
    const bool exact = field.type == 0 || field.type == 'd' || std::abs(value) >= 1e15L;
    written[field.key] = exact ? value : std::strtod(print(field, value).c_str(), nullptr);
  }
  return written;
}

// While fewer than k are held, every save is admitted. Then it must strictly beat the worst, which goes.
void TopK::offer(long double score) {
  const bool full = std::ssize(ranking_) == k_;
  scores_.push_back(score);
  if (full && (k_ == 0 || !beats(score, scores_[ranking_.back()], maximise_))) return;
  if (full) ranking_.pop_back();
  auto place = ranking_.begin();
  while (place != ranking_.end() && !beats(score, scores_[*place], maximise_)) ++place;
  ranking_.insert(place, scores_.size() - 1);
}

std::set<size_t> left_by_prune(const std::vector<long double>& scores, bool maximise, int k) {
  TopK top(maximise, k);
  for (const long double score : scores) top.offer(score);
  std::set<size_t> left(top.ranking().begin(), top.ranking().end());
  for (size_t save = 0; save < scores.size(); ++save) {
    const auto beats_it = [&](long double other) { return beats(other, scores[save], maximise); };
    if (std::none_of(scores.begin(), scores.end(), beats_it)) left.insert(save);
  }
  return left;
}

}  // namespace lockstep::reference
