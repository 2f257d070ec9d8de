// What a campaign's cases came to, and what they covered. The order in which they are added does not matter.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "properties/fuzz/properties.h"
#include "properties/fuzz/space.h"

namespace lockstep::properties::fuzz {

// Keeps three significant digits of each value, so that its size is bounded.
class Distribution {
 public:
  void add(double value);
  // The least value that `share` of all do not exceed; NaN if there are none.
  double quantile(double share) const;

 private:
  std::map<double, int64_t> counts_;
  int64_t total_ = 0;
};

// Which pairs of feature values came up together.
class PairCoverage {
 public:
  explicit PairCoverage(const Space& space);

  void add(const Draw& draw);

  struct Summary {
    int64_t valid = 0;
    std::vector<std::string> missed;  // "stage=3,optimizer=Muon", which --only takes.
  };
  Summary summary() const;

 private:
  const Space& space_;
  std::vector<size_t> first_;  // By feature: the number of its first label, among all features' labels.
  size_t label_count_ = 0;
  std::vector<bool> seen_;
};

struct Tally {
  // Cases that ended alike.
  struct Group {
    int64_t count = 0;
    std::vector<int64_t> first_cases;  // The lowest indices, in order.
  };

  struct Precision {
    int64_t judged = 0;
    std::map<std::string, Group> failures;   // By property and kind.
    std::map<std::string, Group> unchecked;  // By reason.
    Distribution detectable_error;
    Distribution worst_ratio;
  };

  Tally(const Space& space, size_t examples_per_group);

  // Coverage and distributions count only the cases that pass. A `known` failure is no example.
  void add(int64_t index, const Draw& draw, const Judgement& judgement, bool known = false);

  size_t examples;
  int64_t judged = 0;
  int64_t multi_rank = 0;  // Of the judged.
  int64_t failed = 0;
  int64_t known_failures = 0;  // Of the failed, those that the baseline has too.
  int64_t unchecked = 0;
  int64_t refused = 0;
  std::map<std::string, Group> refusals;  // An outside subject's, by message.
  std::map<DType, Precision> precisions;
  std::map<std::string, int64_t> properties;  // How many cases were drawn for each.
  PairCoverage pairs;
  std::vector<int64_t> edges;
  std::map<std::string, Distribution> sizes;

 private:
  const Space& space_;
};

}  // namespace lockstep::properties::fuzz
