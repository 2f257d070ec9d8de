#include "oracles/model_mistakes.h"

#include <algorithm>
#include <array>
#include <map>

#include "oracles/causes.h"

namespace lockstep::oracles {
namespace {

using reference::TokenBatch;

struct Ignorable {
  std::vector<int64_t> TokenBatch::*tensor;
  std::string_view cause;
  const char* detail;
};

constexpr std::array<Ignorable, 3> kIgnorables = {{
    {&TokenBatch::documents, causes::kDocumentsLeak,
     "tokens attend to the earlier documents that are packed into their row"},
    {&TokenBatch::mask, causes::kMaskIgnored, "padding is treated like any other token"},
    {&TokenBatch::positions, causes::kPositionsIgnored, "positions count from the start of each row"},
}};

struct Averaging {
  std::pair<int, int64_t> (*group_of)(const RecordedMicroBatch&);
  const char* detail;
};

constexpr std::array<Averaging, 3> kAveragings = {{
    {[](const RecordedMicroBatch& b) { return std::pair(b.rank, b.index); },
     "ranks and micro-batches weigh equally, whatever their loss_weight"},
    {[](const RecordedMicroBatch& b) { return std::pair(b.rank, int64_t{0}); },
     "ranks weigh equally, whatever their loss_weight"},
    {[](const RecordedMicroBatch& b) { return std::pair(0, b.index); },
     "the accumulated micro-batches weigh equally, whatever their loss_weight"},
}};

// Adds the omission to each misreading so far, and to the right reading.
void add_ignoring(const Ignorable& ignorable, const ModelInputs& inputs, std::vector<Misreading>& all) {
  if (std::all_of(inputs.micro_batches.begin(), inputs.micro_batches.end(),
                  [&](const auto& batch) { return (batch.tokens.*ignorable.tensor).empty(); }))
    return;
  std::vector<Misreading> more = all;
  more.push_back({{}, inputs});
  for (Misreading& misreading : more) {
    misreading.departures.push_back({ignorable.cause, ignorable.detail});
    for (RecordedMicroBatch& batch : misreading.inputs.micro_batches)
      (batch.tokens.*ignorable.tensor).clear();
    all.push_back(std::move(misreading));
  }
}

// Each group is averaged by weight, and then all groups count alike.
void add_averaging(const Averaging& averaging, const ModelInputs& inputs, std::vector<Misreading>& all) {
  std::map<std::pair<int, int64_t>, double> weights;
  for (const RecordedMicroBatch& batch : inputs.micro_batches) {
    // One without samples is a rank that shares another's, and no trainer would count it.
    if (!batch.tokens.ids.empty()) weights[averaging.group_of(batch)] += batch.weight();
  }
  Misreading misreading = {{{causes::kMicroBatchesUnweighted, averaging.detail}}, inputs};
  for (RecordedMicroBatch& batch : misreading.inputs.micro_batches) {
    const double weight = batch.tokens.ids.empty() ? 0 : weights.at(averaging.group_of(batch));
    if (weight > 0) batch.emphasis = inputs.total_weight / (weight * static_cast<double>(weights.size()));
  }
  const auto weighs_alike = [&](const ModelInputs& other) {
    return std::equal(other.micro_batches.begin(), other.micro_batches.end(),
                      misreading.inputs.micro_batches.begin(),
                      [](const auto& a, const auto& b) { return a.emphasis == b.emphasis; });
  };
  if (weighs_alike(inputs)) return;
  if (std::none_of(all.begin(), all.end(), [&](const Misreading& m) { return weighs_alike(m.inputs); }))
    all.push_back(std::move(misreading));
}

}  // namespace

std::vector<Misreading> misreadings(const ModelInputs& inputs) {
  std::vector<Misreading> all;
  for (const Ignorable& ignorable : kIgnorables) add_ignoring(ignorable, inputs, all);
  for (const Averaging& averaging : kAveragings) add_averaging(averaging, inputs, all);
  std::stable_sort(all.begin(), all.end(),
                   [](const auto& a, const auto& b) { return a.departures.size() < b.departures.size(); });
  return all;
}

}  // namespace lockstep::oracles
