// How often random tiny steps raise a false alarm, and how often a planted fault is found. Both print their
// figures.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "model_subject.h"

namespace lockstep::oracles {
namespace {

using ::testing::IsEmpty;

double quantile(std::vector<double> values, double share) {
  const auto nth = values.begin() + static_cast<int64_t>(share * static_cast<double>(values.size()));
  std::nth_element(values.begin(), nth, values.end());
  return *nth;
}

void expect_no_false_alarm(DType precision, uint64_t case_count) {
  std::vector<double> median_bounds;
  for (uint64_t seed = 0; seed < case_count; ++seed) {
    const ModelResult result = Subject(random_setup(seed, precision)).check();
    EXPECT_THAT(failures(result), IsEmpty()) << "seed " << seed;
    EXPECT_EQ(result.allowance, "") << "seed " << seed;
    std::vector<double> bounds;
    for (const ModelComparison& comparison : result.comparisons) {
      ASSERT_TRUE(precision != DType::kF64 || comparison.error < 1e-9) << "seed " << seed;
      if (!comparison.parameter.empty() && comparison.bound > 0) bounds.push_back(comparison.bound);
    }
    if (!bounds.empty()) median_bounds.push_back(quantile(bounds, 0.5));
  }
  ASSERT_GT(median_bounds.size(), case_count * 9 / 10);
  fmt::print("the median tensor's bound: {:.2g} in the median case, {:.2g} in the 99th of 100\n",
             quantile(median_bounds, 0.5), quantile(median_bounds, 0.99));
}

void scale_one_gradient(Subject& subject, uint64_t seed, double factor) {
  const std::vector<ParameterSpec>& parameters = subject.header.recipe.groups[0].parameters;
  for (size_t i = seed;; ++i) {
    const std::string key = keys::reduced_grad(parameters[i % parameters.size()].name);
    const std::vector<double> values = subject.snapshot.find(0, key)->values();
    if (std::any_of(values.begin(), values.end(), [](double value) { return value != 0; }))
      return subject.scale(0, key, factor);
  }
}

// Each makes the record disagree with its header.
struct Fault {
  const char* name;
  void (*plant)(Subject&, uint64_t seed);
  double least_bf16_share;  // Of the cases in which it is found.
};

const Fault kFaults[] = {
    {"one gradient 0.1% too large", [](Subject& s, uint64_t seed) { scale_one_gradient(s, seed, 1.001); }, 0},
    {"one gradient 4% too large", [](Subject& s, uint64_t seed) { scale_one_gradient(s, seed, 1.04); }, 0.15},
    {"one gradient 10% too large", [](Subject& s, uint64_t seed) { scale_one_gradient(s, seed, 1.1); }, 0.7},
    {"one bias dropped",
     [](Subject& s, uint64_t) { s.scale(0, keys::weight("model.layers.0.self_attn.v_proj.bias"), 0); }, 0.8},
    {"one RoPE band wrong", [](Subject& s, uint64_t) { s.header.model->rope.high_freq_factor = 2; }, 0.5},
    {"window one too wide", [](Subject& s, uint64_t) { ++s.header.model->sliding_windows[0]; }, 0.8},
};

// A random case in which each of kFaults changes the maths.
SubjectSetup exposed_setup(uint64_t seed, DType precision) {
  SubjectSetup setup = random_setup(seed, precision);
  setup.model.qkv_bias = true;
  setup.model.head_dim = 8;
  setup.model.rope = {
      .theta = 50, .scaling = RopeSpec::Scaling::kLlama3, .factor = 8, .original_max_positions = 32};
  setup.model.sliding_windows.assign(setup.model.layer_count, 4);
  setup.length = std::max<int64_t>(setup.length, 6);
  setup.ranks = std::min(setup.ranks, 2);
  setup.micro_batches = 1;
  setup.masked_label_fraction = 0;
  setup.reduced_only = true;
  return setup;
}

class ModelRates : public ::testing::TestWithParam<DType> {};

TEST_P(ModelRates, NoFalseAlarm) { expect_no_false_alarm(GetParam(), 500); }

// Takes about two minutes for each precision.
TEST_P(ModelRates, DISABLED_NoFalseAlarmInManyCases) { expect_no_false_alarm(GetParam(), 100000); }

TEST_P(ModelRates, FaultsAreFound) {
  constexpr int kCases = 50;
  for (const Fault& fault : kFaults) {
    int found = 0;
    for (uint64_t seed = 0; seed < kCases; ++seed) {
      Subject subject(exposed_setup(seed, GetParam()));
      fault.plant(subject, seed);
      found += failures(subject.check()).empty() ? 0 : 1;
    }
    fmt::print("{}: found in {} of {}\n", fault.name, found, kCases);
    EXPECT_GE(found, kCases * (size_bytes(GetParam()) == 2 ? fault.least_bf16_share : 1)) << fault.name;
  }
}

// Without a survey, what is stated is the bound at which the right gradient passed.
TEST_P(ModelRates, AnErrorOfTheStatedSizeIsFound) {
  constexpr int kCases = 100;
  std::array<int, 2> found = {};
  for (uint64_t seed = 0; seed < kCases; ++seed) {
    const Subject right(exposed_setup(seed, GetParam()));
    const StepRecord record = {0, right.snapshot, right.snapshot};
    std::vector<ModelComparison> gradients = check_model(right.header, record, 1, {}, true).comparisons;
    std::erase_if(gradients, [](const auto& c) { return !c.widest_bound || c.error == 0; });
    const ModelComparison& chosen = gradients.at(seed % gradients.size());
    for (const bool surveyed : {false, true}) {
      Subject wrong = right;
      wrong.scale(0, keys::reduced_grad(chosen.parameter),
                  1 + (surveyed ? chosen.widest_bound.value() : chosen.bound));
      found[surveyed ? 1 : 0] += failures(wrong.check()).empty() ? 0 : 1;
    }
  }
  fmt::print("found in {} of {} without a survey, and in {} with one\n", found[0], kCases, found[1]);
  EXPECT_GE(found[1], 0.85 * kCases);
}

INSTANTIATE_TEST_SUITE_P(All, ModelRates,
                         ::testing::Values(DType::kF64, DType::kF32, DType::kBF16, DType::kF16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace lockstep::oracles
