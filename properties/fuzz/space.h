// The set of cases that the fuzzer draws from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/case.h"
#include "properties/fuzz/features.h"

namespace lockstep::properties::fuzz {

// A set of one feature's labels, as bits.
using Labels = uint64_t;

struct Term {
  size_t feature;
  Labels labels;
};

struct Feature {
  struct Value {
    Json::Value json;  // Null if it is not written.
    size_t label;
    double weight;
  };

  FeatureRow row;
  std::vector<std::string> labels;
  std::vector<Value> values;  // Simplest first.
  std::vector<Term> needs;
};

// A point of a Space.
struct Draw {
  std::vector<size_t> values;  // By feature. One whose needs are not met keeps a value, which has no effect.
  uint64_t seed = 0;
};

class Space {
 public:
  // Every case starts as `base`, the JSON of a Case, and then takes its features.
  explicit Space(std::span<const FeatureRow> rows = feature_rows(), Json::Value base = Json::objectValue);

  // Keeps the cases that meet a word of --only: a theme, or `feature=label|label`. Throws InputError if the
  // word is unknown, or if no case is left.
  void keep_only(const std::string& word);
  // Gives a feature this one value, which need not be among its own.
  void fix(std::string_view feature, const Json::Value& value);

  // The next three fit the space to what an outside subject can do. They throw InputError for bad text.
  // Takes the place of the row of that name, or else comes last. The row's texts must outlive the space.
  void define(const FeatureRow& row);
  // Where the feature is present, it has one of these labels: `label|label`.
  void limit(std::string_view feature, std::string_view labels);
  // The feature is absent unless these terms hold too.
  void require(std::string_view feature, std::string_view needs);

  std::optional<size_t> find(std::string_view feature) const;
  const std::vector<Feature>& features() const { return features_; }
  bool allows(size_t feature, size_t value) const;
  // Whether some case meets all the terms.
  bool is_possible(std::span<const Term> terms) const;

  // By feature: its label, or nothing if the feature is absent.
  std::vector<std::optional<size_t>> labels_of(const Draw& draw) const;
  const std::string& label_of(const Draw& draw, std::string_view feature) const;
  Case case_of(const Draw& draw) const;

 private:
  // Terms on features that this space lacks are left out: the base has settled those.
  std::vector<Term> parse_terms(std::string_view text) const;
  // Returns whether any case is left.
  bool restrict(const Term& term, std::vector<Labels>& allowed) const;

  Json::Value base_;
  std::vector<Feature> features_;
  std::vector<Labels> allowed_;
};

}  // namespace lockstep::properties::fuzz
