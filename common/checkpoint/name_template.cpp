#include "common/checkpoint/name_template.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/checkpoint/words.h"
#include "common/error.h"

namespace lockstep::checkpoint {
namespace {

constexpr int kMaxDigits = 17;  // For a width or a precision.
constexpr double kMaxFixed =
    1e15;  // A diverged loss gets an exponent, or its digits would not fit in a name.
constexpr size_t kMaxValueBytes = 35;  // A sign, 16 digits, a point and kMaxDigits more.
constexpr size_t kMaxNameBytes = 240;  // File systems take 255, and a version may follow.

// -1 if there are no digits. Reads two at most.
int consume_count(std::string_view& text) {
  const size_t digits = leading(text.substr(0, 2), is_digit).size();
  const int count = digits > 0 ? std::stoi(std::string(text.substr(0, digits))) : -1;
  text.remove_prefix(digits);
  return count;
}

}  // namespace

NameTemplate::NameTemplate(std::string text) : text_(std::move(text)) {
  if (text_.empty()) refuse("is empty");
  std::string_view rest = text_;
  for (size_t open = 0; (open = rest.find_first_of("{}")) != std::string_view::npos;) {
    const size_t close = rest.find_first_of("{}", open + 1);
    if (rest[open] != '{' || close == std::string_view::npos || rest[close] != '}') {
      refuse("has a brace without its partner");
    }
    const std::string_view field = rest.substr(open + 1, close - open - 1);
    const size_t colon = std::min(field.find(':'), field.size());
    std::string_view format = field.substr(std::min(colon + 1, field.size()));
    Slot slot{std::string(rest.substr(0, open)), std::string(field.substr(0, colon)), std::string(format)};
    if (slot.key.empty()) refuse("has a field without a key");
    if (uses(slot.key)) refuse(fmt::format("has {{{}}} twice", slot.key));
    if (!consume(format, "+")) consume(format, " ");
    const bool zeros = consume(format, "0");
    const int width = consume_count(format);
    const bool has_precision = consume(format, ".");
    if (has_precision) slot.precision = consume_count(format);
    if (!format.empty()) slot.type = format[0];
    if (format.size() > 1 || format.find_first_not_of("dfeEgG") == 0 || (zeros && width <= 0) ||
        slot.format.find("00") == 0 || std::max(width, slot.precision) > kMaxDigits ||
        (has_precision && (slot.precision < 0 || slot.type == 'd'))) {
      refuse(fmt::format("has the format '{}', which is not like 08d, .4f or .2e with at most {} digits",
                         slot.format, kMaxDigits));
    }
    slot.width = std::max(width, 0);
    slots_.push_back(std::move(slot));
    rest.remove_prefix(close + 1);
  }
  tail_ = rest;
}

void NameTemplate::refuse(std::string_view problem) const {
  throw InputError(
      fmt::format("the name template '{}' {}; an example is '{{step}}-{{val_loss:.4f}}'", text_, problem));
}

bool NameTemplate::uses(std::string_view key) const {
  return std::any_of(slots_.begin(), slots_.end(), [&](const Slot& slot) { return slot.key == key; });
}

void NameTemplate::check(const Metrics& offered) const {
  size_t longest = tail_.size();
  for (const Slot& slot : slots_) {
    const auto found = offered.find(slot.key);
    if (found == offered.end()) {
      std::vector<std::string_view> keys;
      for (const auto& entry : offered) keys.push_back(entry.first);
      refuse(fmt::format("uses {{{}}}, but this run has only {}", slot.key, fmt::join(keys, ", ")));
    }
    if (slot.type == 'd' && std::holds_alternative<double>(found->second)) {
      refuse(fmt::format("prints {} with 'd', but it is not an integer", slot.key));
    }
    longest += slot.before.size() + slot.key.size() + 1 + kMaxValueBytes;
  }
  if (longest > kMaxNameBytes) refuse(fmt::format("can give names of more than {} bytes", kMaxNameBytes));
  if (std::any_of(text_.begin(), text_.end(),
                  [](unsigned char c) { return c == '/' || c == '\\' || c < ' '; })) {
    refuse("has a slash or a control character, but must name one folder");
  }
  if (text_.front() == '.' || text_.front() == ' ' || text_.back() == ' ') {
    refuse("starts with a dot, or has a space at one end");
  }
}

std::string NameTemplate::format(const Metrics& values) const {
  std::string name;
  for (const Slot& slot : slots_) {
    const auto found = values.find(slot.key);
    LOCKSTEP_CHECK(found != values.end());
    name += slot.before;
    if (!slot.before.ends_with('=')) name += slot.key + '=';
    const std::string pattern = "{:" + slot.format + "}";
    const int64_t* integer = std::get_if<int64_t>(&found->second);
    const double real = integer ? static_cast<double>(*integer) : std::get<double>(found->second);
    if (integer && slot.precision < 0 && (slot.type == 0 || slot.type == 'd')) {
      name += fmt::format(fmt::runtime(pattern), *integer);
    } else if (slot.format.empty() || !(std::abs(real) < kMaxFixed)) {
      name += to_text(found->second);
    } else {
      name += fmt::format(fmt::runtime(pattern), real);
    }
  }
  return name + tail_;
}

// The format is what tells fields apart when nothing separates them, as in {epoch:02d}{loss:.2f}.
bool NameTemplate::Slot::could_print(std::string_view number) const {
  const std::string_view digits = number.substr(std::min(number.find_first_not_of(' '), number.size()));
  const std::optional<Number> value = to_number(digits);
  if (!value) return false;
  if (type == 'd') return std::holds_alternative<int64_t>(*value) && number.size() >= width;
  const double real = std::visit([](auto held) { return static_cast<double>(held); }, *value);
  if (type != 'f' || !(std::abs(real) < kMaxFixed)) return true;
  const size_t decimals = digits.size() - std::min(digits.find('.'), digits.size() - 1) - 1;
  return digits.find_first_of("eE") == std::string_view::npos &&
         static_cast<int>(decimals) == (precision < 0 ? 6 : precision);
}

// Counts the ways in which a name fits, up to two.
struct NameTemplate::Search {
  const NameTemplate& pattern;
  std::vector<std::string_view> texts;  // The current way's value for each slot.
  std::vector<bool> dead_ends;          // By bytes left and slot.
  Metrics values;
  int ways = 0;

  void match(size_t index, std::string_view rest) {
    if (index == texts.size()) {
      if (rest != pattern.tail_ || ++ways > 1) return;
      for (size_t i = 0; i < texts.size(); ++i) values[pattern.slots_[i].key] = *to_number(texts[i]);
      return;
    }
    const Slot& slot = pattern.slots_[index];
    const size_t state = rest.size() * texts.size() + index;
    if (dead_ends[state] || !consume(rest, slot.before)) return;
    if (rest.starts_with(slot.key) && rest.substr(slot.key.size()).starts_with('=')) {
      rest.remove_prefix(slot.key.size() + 1);
    }
    const int ways_before = ways;
    const size_t padding = std::min(rest.find_first_not_of(' '), rest.size());
    for (size_t length = number_length(rest.substr(padding)); length > 0 && ways < 2; --length) {
      if (!slot.could_print(rest.substr(0, padding + length))) continue;
      texts[index] = rest.substr(padding, length);
      match(index + 1, rest.substr(padding + length));
    }
    dead_ends[state] = ways == ways_before;
  }
};

std::optional<Metrics> NameTemplate::parse(std::string_view body) const {
  Search search{*this, std::vector<std::string_view>(slots_.size()),
                std::vector<bool>((body.size() + 1) * slots_.size())};
  search.match(0, body);
  if (search.ways != 1) return {};
  return std::move(search.values);
}

}  // namespace lockstep::checkpoint
