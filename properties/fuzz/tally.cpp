#include "properties/fuzz/tally.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "properties/fuzz/edges.h"

namespace lockstep::properties::fuzz {

void Distribution::add(double value) {
  ++counts_[std::strtod(fmt::format("{:.3g}", value).c_str(), nullptr)];
  ++total_;
}

double Distribution::quantile(double share) const {
  int64_t below = 0;
  for (const auto& [value, count] : counts_) {
    below += count;
    if (static_cast<double>(below) >= share * static_cast<double>(total_)) return value;
  }
  return std::nan("");
}

PairCoverage::PairCoverage(const Space& space) : space_(space) {
  for (const Feature& feature : space.features()) {
    first_.push_back(label_count_);
    label_count_ += feature.labels.size();
  }
  seen_.resize(label_count_ * label_count_);
}

void PairCoverage::add(const Draw& draw) {
  const std::vector<std::optional<size_t>> labels = space_.labels_of(draw);
  std::vector<size_t> present;
  for (size_t feature = 0; feature < labels.size(); ++feature) {
    const std::optional<size_t> label = labels[feature];
    if (!label) continue;
    for (const size_t earlier : present) seen_[earlier * label_count_ + first_[feature] + *label] = true;
    present.push_back(first_[feature] + *label);
  }
}

PairCoverage::Summary PairCoverage::summary() const {
  std::vector<Term> terms;
  std::vector<std::string> names;
  for (size_t i = 0; i < space_.features().size(); ++i) {
    const Feature& feature = space_.features()[i];
    for (size_t label = 0; label < feature.labels.size(); ++label) {
      terms.push_back({i, Labels{1} << label});
      names.push_back(fmt::format("{}={}", feature.row.name, feature.labels[label]));
    }
  }
  Summary summary;
  for (size_t a = 0; a < label_count_; ++a) {
    for (size_t b = a + 1; b < label_count_; ++b) {
      if (!space_.is_possible(std::array{terms[a], terms[b]})) continue;
      ++summary.valid;
      if (!seen_[a * label_count_ + b]) summary.missed.push_back(fmt::format("{},{}", names[a], names[b]));
    }
  }
  return summary;
}

Tally::Tally(const Space& space, size_t examples_per_group)
    : examples(examples_per_group), pairs(space), edges(fuzz::edges().size()), space_(space) {}

void Tally::add(int64_t index, const Draw& draw, const Judgement& judgement, bool known) {
  const auto join = [&](Group& group) {
    ++group.count;
    if (known) return;
    std::vector<int64_t>& first = group.first_cases;
    first.insert(std::upper_bound(first.begin(), first.end(), index), index);
    first.resize(std::min(first.size(), examples));
  };
  if (judgement.refused) {
    ++refused;
    return join(refusals[judgement.kind]);
  }
  Precision& precision = precisions[judgement.precision];
  if (judgement.verdict == oracles::Verdict::kUnchecked) {
    ++unchecked;
    return join(precision.unchecked[judgement.kind]);
  }
  ++judged;
  ++precision.judged;
  multi_rank += judgement.ranks > 1 ? 1 : 0;
  if (judgement.failed()) {
    ++failed;
    known_failures += known ? 1 : 0;
    return join(precision.failures[fmt::format("{}: {}", name_of(judgement.property), judgement.kind)]);
  }
  ++properties[space_.label_of(draw, "property")];
  pairs.add(draw);
  for (size_t edge = 0; edge < judgement.reached.size(); ++edge)
    edges[edge] += judgement.reached[edge] ? 1 : 0;
  sizes["ranks"].add(judgement.ranks);
  sizes["parameters"].add(static_cast<double>(judgement.parameters));
  sizes["tokens"].add(static_cast<double>(judgement.tokens));
  // A forward-only case has no update.
  if (std::isfinite(judgement.detectable_error)) precision.detectable_error.add(judgement.detectable_error);
  precision.worst_ratio.add(judgement.worst_ratio);
}

}  // namespace lockstep::properties::fuzz
