#include "properties/fuzz/space.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "common/error.h"
#include "common/field.h"
#include "common/json.h"

namespace lockstep::properties::fuzz {
namespace {

constexpr Labels kAllLabels = ~Labels{0};

// Leaves brackets and braces whole.
std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(text.empty() ? 0 : 1);
  int depth = 0;
  for (const char c : text) {
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (c == separator && depth == 0) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

void add_word(Feature& feature, const std::string& word) {
  const std::vector<std::string> weighted = split(word, ':');
  const double weight = weighted.size() == 2 ? std::strtod(weighted[1].c_str(), nullptr) : 0;
  if (!(weight > 0 && weight < 1e9) || weighted[0].empty() || weighted[0].ends_with('=') ||
      feature.labels.size() == std::numeric_limits<Labels>::digits) {
    throw InputError(fmt::format("the feature {} takes up to 64 words like label=value,value:weight, not {}",
                                 feature.row.name, word));
  }
  const std::vector<std::string> named = split(weighted[0], '=');
  std::vector<std::string> texts = split(named.back(), ',');
  for (std::string& text : texts) {
    const bool written = !text.starts_with('~');
    if (!written) text.erase(0, 1);
    feature.values.push_back({written ? parse_assigned(text, word) : Json::Value(), feature.labels.size(),
                              weight / static_cast<double>(texts.size())});
  }
  feature.labels.push_back(named.size() > 1    ? named.front()
                           : texts.size() == 1 ? texts.front()
                                               : fmt::format("{}-{}", texts.front(), texts.back()));
}

template <typename Rows>
std::string names_of(const Rows& rows) {
  std::vector<std::string_view> names(rows.size());
  std::transform(rows.begin(), rows.end(), names.begin(), [](const auto& row) { return row.name; });
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

Space::Space(std::span<const FeatureRow> rows, Json::Value base) : base_(std::move(base)) {
  for (const FeatureRow& row : rows) define(row);
}

void Space::define(const FeatureRow& row) {
  Feature feature{.row = row};
  for (const std::string& word : split(row.values, ' ')) add_word(feature, word);
  if (feature.values.empty()) throw InputError(fmt::format("the feature {} has no values", row.name));
  const size_t index = find(row.name).value_or(features_.size());
  features_.resize(std::max(features_.size(), index + 1));
  allowed_.resize(features_.size(), kAllLabels);
  features_[index] = std::move(feature);
  require(row.name, row.needs);
}

void Space::limit(std::string_view feature, std::string_view labels) {
  for (const Term& term : parse_terms(fmt::format("{}={}", feature, labels)))
    allowed_[term.feature] = term.labels;
  if (labels.empty()) throw InputError(fmt::format("the feature {} has no values left", feature));
}

void Space::require(std::string_view feature, std::string_view needs) {
  const size_t index = find(feature).value();
  for (const Term& term : parse_terms(needs)) {
    if (term.feature >= index)
      throw InputError(fmt::format("the feature {} can need only earlier ones, not {}", feature, needs));
    features_[index].needs.push_back(term);
  }
}

std::optional<size_t> Space::find(std::string_view feature) const {
  for (size_t i = 0; i < features_.size(); ++i) {
    if (features_[i].row.name == feature) return i;
  }
  return std::nullopt;
}

std::vector<Term> Space::parse_terms(std::string_view text) const {
  std::vector<Term> terms;
  for (const std::string& term : split(text, ',')) {
    const size_t equals = term.find('=');
    const std::optional<size_t> feature = find(term.substr(0, equals));
    if (!feature) continue;
    const std::vector<std::string>& labels = features_[*feature].labels;
    Labels set = 0;
    for (const std::string& label : split(term.substr(equals + 1), '|')) {
      const auto found = std::find_if(labels.begin(), labels.end(), [&](const std::string& own) {
        return to_lower(own) == to_lower(label);
      });
      if (found == labels.end()) {
        throw InputError(fmt::format("--only {}: {} is no value of that feature; use one of: {}", term, label,
                                     fmt::join(labels, ", ")));
      }
      set |= Labels{1} << (found - labels.begin());
    }
    terms.push_back({*feature, set});
  }
  return terms;
}

bool Space::restrict(const Term& term, std::vector<Labels>& allowed) const {
  const std::vector<Term>& needs = features_[term.feature].needs;
  return (allowed[term.feature] &= term.labels) != 0 &&
         std::all_of(needs.begin(), needs.end(), [&](const Term& need) { return restrict(need, allowed); });
}

void Space::keep_only(const std::string& word) {
  const std::string lower = to_lower(word);
  const auto theme = std::find_if(themes().begin(), themes().end(), [&](Theme t) { return t.name == lower; });
  const std::string text = theme == themes().end() ? lower : std::string(theme->terms);
  if (text.find('=') == std::string::npos) {
    throw InputError(
        fmt::format("--only {}: this release has no such feature; use feature=value, or one of: {}", word,
                    names_of(themes())));
  }
  const std::string subject = text.substr(0, text.find('='));
  if (!find(subject)) {
    const bool known = std::any_of(feature_rows().begin(), feature_rows().end(),
                                   [&](const FeatureRow& row) { return row.name == subject; });
    std::vector<FeatureRow> rows(features_.size());
    std::transform(features_.begin(), features_.end(), rows.begin(), [](const Feature& f) { return f.row; });
    throw InputError(
        known ? fmt::format("--only {}: --model or --config decides {}; drop one of them, or use --set", word,
                            subject)
              : fmt::format("--only {}: {} is no feature; use one of: {}", word, subject, names_of(rows)));
  }
  for (const Term& term : parse_terms(text)) {
    if (!restrict(term, allowed_))
      throw InputError(
          fmt::format("--only {} cannot hold together with the words before it; drop one", word));
  }
}

void Space::fix(std::string_view feature, const Json::Value& value) {
  const size_t index = find(feature).value();
  features_[index].values = {{value, 0, 1}};
  features_[index].labels = {excerpt(value)};
  allowed_[index] = kAllLabels;
}

bool Space::allows(size_t feature, size_t value) const {
  return (allowed_[feature] >> features_[feature].values[value].label & 1) != 0;
}

bool Space::is_possible(std::span<const Term> terms) const {
  std::vector<Labels> allowed = allowed_;
  return std::all_of(terms.begin(), terms.end(), [&](const Term& term) { return restrict(term, allowed); });
}

std::vector<std::optional<size_t>> Space::labels_of(const Draw& draw) const {
  std::vector<std::optional<size_t>> labels(features_.size());
  const auto holds = [&](const Term& term) {
    const std::optional<size_t> label = labels[term.feature];
    return label && (term.labels >> *label & 1) != 0;
  };
  for (size_t i = 0; i < features_.size(); ++i) {
    const Feature& feature = features_[i];
    if (std::all_of(feature.needs.begin(), feature.needs.end(), holds))
      labels[i] = feature.values[draw.values[i]].label;
  }
  return labels;
}

const std::string& Space::label_of(const Draw& draw, std::string_view feature) const {
  const size_t index = find(feature).value();
  return features_[index].labels[features_[index].values[draw.values[index]].label];
}

Case Space::case_of(const Draw& draw) const {
  Json::Value spec = base_;
  spec["seed"] = draw.seed;
  const std::vector<std::optional<size_t>> labels = labels_of(draw);
  for (size_t i = 0; i < features_.size(); ++i) {
    const FeatureRow& row = features_[i].row;
    const Json::Value& value = features_[i].values[draw.values[i]].json;
    if (!labels[i] || value.isNull()) continue;
    if (row.write != nullptr) {
      row.write(spec, value);
    } else {
      at_key(row.part == Part::kRun ? spec : spec[row.part == Part::kModel ? "model" : "config"], row.key) =
          value;
    }
  }
  return parse_case(spec, "generated case");
}

}  // namespace lockstep::properties::fuzz
