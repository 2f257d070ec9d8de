#include "engine.h"

#include <cmath>

namespace {

using Values = std::vector<float>;

constexpr int kRanks = 2;
constexpr int kSteps = 3;
constexpr int kSize = 16;
constexpr float kRate = 0.01F;
constexpr float kBeta1 = 0.875F;
constexpr float kBeta2 = 0.96875F;
constexpr float kEpsilon = 1e-8F;

lockstep::Tensor tensor_of(const Values& values) {
  return lockstep::Tensor::from(std::vector<double>(values.begin(), values.end()), {kSize},
                                lockstep::DType::kF32);
}

lockstep::RunHeader recipe() {
  lockstep::RunHeader header{.producer = "example engine", .world_size = kRanks, .steps = kSteps};
  header.recipe.groups = {
      {.beta1 = kBeta1, .beta2 = kBeta2, .eps = kEpsilon, .parameters = {{"w", {kSize}}}}};
  header.rates = {std::vector<double>(kSteps, kRate)};
  return header;
}

}  // namespace

Recording train(bool sums_ranks) {
  namespace keys = lockstep::keys;
  Recording recording{recipe()};
  Values weight(kSize, 1);
  Values first(kSize);
  Values second(kSize);
  for (int step = 0;; ++step) {
    lockstep::MemorySnapshot& record = recording.steps.emplace_back(kRanks);
    record.tensors(0) = {{keys::weight("w"), tensor_of(weight)},
                         {keys::state(keys::kExpAvg, "w"), tensor_of(first)},
                         {keys::state(keys::kExpAvgSq, "w"), tensor_of(second)}};
    if (step == kSteps) return recording;

    Values gradient(kSize);
    for (int rank = 0; rank < kRanks; ++rank) {
      Values own(kSize);
      for (int i = 0; i < kSize; ++i) {
        own[i] = weight[i] - std::sin(static_cast<float>(i + kSize * (rank + kRanks * step)));
        gradient[i] += sums_ranks ? own[i] : own[i] / kRanks;
      }
      record.tensors(rank)[keys::grad(0, "w")] = tensor_of(own);
    }
    const auto count = static_cast<float>(step + 1);
    for (int i = 0; i < kSize; ++i) {
      first[i] = kBeta1 * first[i] + (1 - kBeta1) * gradient[i];
      second[i] = kBeta2 * second[i] + (1 - kBeta2) * gradient[i] * gradient[i];
      weight[i] -= kRate * first[i] / (1 - std::pow(kBeta1, count)) /
                   (std::sqrt(second[i] / (1 - std::pow(kBeta2, count))) + kEpsilon);
    }
  }
}
