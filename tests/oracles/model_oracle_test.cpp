#include "oracles/model_oracle.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>

#include "common/error.h"
#include "model_subject.h"

namespace lockstep::oracles {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Gt;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Lt;
using ::testing::Not;
using ::testing::ThrowsMessage;

constexpr const char* kUp = "model.layers.0.mlp.up_proj.weight";
constexpr const char* kQuery = "model.layers.1.self_attn.q_proj.weight";

std::string at(const std::string& quantity, const std::string& parameter, int rank, int micro_batch) {
  return quantity + " " + parameter + " " + std::to_string(rank) + " " + std::to_string(micro_batch);
}

TEST(ModelOracle, AMeanOfMeansIsNamedFromTheReducedGradientAlone) {
  Subject subject({.precision = DType::kBF16, .masked_label_fraction = 0.5});
  for (const ParameterSpec& parameter : subject.header.model->parameters()) {
    std::vector<double> mean(element_count(parameter.shape));
    for (int term = 0; term < 4; ++term) {
      const auto part = subject.snapshot.tensors(term / 2).extract(keys::grad(term % 2, parameter.name));
      const std::vector<double> values = part.mapped().values();
      for (size_t i = 0; i < mean.size(); ++i) mean[i] += values[i] / 4;
    }
    subject.snapshot.tensors(0)[keys::reduced_grad(parameter.name)] = Tensor::from(mean, parameter.shape);
  }
  const ModelResult result = subject.check();
  ASSERT_EQ(result.departures.size(), 1);
  EXPECT_EQ(result.departures[0].cause, "micro-batches-unweighted");
}

class ModelOracleInPrecision : public ::testing::TestWithParam<DType> {};

TEST_P(ModelOracleInPrecision, NamesTheOneGradientThatIsSlightlyOff) {
  const std::map<DType, double> errors = {
      {DType::kF64, 1e-12}, {DType::kF32, 1e-4}, {DType::kBF16, 0.2}, {DType::kF16, 0.03}};
  Subject local({.precision = GetParam()});
  local.scale(1, keys::grad(0, kUp), 1 + errors.at(GetParam()));
  EXPECT_THAT(failures(local.check()), ElementsAre(at("gradient", kUp, 1, 0)));
  Subject reduced({.precision = GetParam(), .reduced_only = true});
  reduced.scale(0, keys::reduced_grad(kUp), 1 + errors.at(GetParam()));
  EXPECT_THAT(failures(reduced.check()), ElementsAre(at("reduced_gradient", kUp, -1, -1)));
}

// With a window of one, no probability depends on a query or a key.
TEST_P(ModelOracleInPrecision, AVanishingGradientMayBeNoiseOrAbsentButNotLarge) {
  SubjectSetup setup{.precision = GetParam(), .loss_scale = 256};
  setup.model.sliding_windows = {1, 1};
  Subject subject(setup);
  ASSERT_THAT(subject.snapshot.find(0, keys::grad(0, kQuery))->values(), Contains(Not(0.0)));
  subject.snapshot.tensors(0).erase(keys::grad(1, kQuery));
  EXPECT_THAT(failures(subject.check()), IsEmpty());
  subject.scale(0, keys::grad(0, kQuery), 100);
  EXPECT_THAT(failures(subject.check()), ElementsAre(at("gradient", kQuery, 0, 0)));
}

INSTANTIATE_TEST_SUITE_P(All, ModelOracleInPrecision,
                         ::testing::Values(DType::kF64, DType::kF32, DType::kBF16, DType::kF16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST(ModelOracle, ComputingInACoarserTypeThanAskedFails) {
  Subject subject({.precision = DType::kF16});
  subject.header.recipe.types = {};
  EXPECT_THAT(failures(subject.check()), Contains(at("gradient", kUp, 0, 0)));
}

TEST(ModelOracle, Fp32InAnFp64RunIsAllowedOnlyIfTypesAreNotStated) {
  Subject subject({.precision = DType::kF32});
  subject.header.recipe.types = {DType::kF64, DType::kF64, DType::kF64};
  EXPECT_THAT(failures(subject.check()), IsEmpty());
  EXPECT_THAT(subject.check().allowance, HasSubstr("held to fp32"));
  subject.header.types_stated = true;
  EXPECT_THAT(failures(subject.check()), Contains(at("gradient", kUp, 0, 0)));
}

TEST(ModelOracle, AnExactLossShowsThatFp32IsNoExcuse) {
  Subject subject({.precision = DType::kF64, .reduced_only = true});
  subject.header.recipe.gradient_factor = 1 + 1e-8;
  EXPECT_THAT(failures(subject.check()), Contains(at("reduced_gradient", kUp, -1, -1)));
}

TEST(ModelOracle, NamesAGradientThatIsAMultipleOfTheRightOne) {
  const auto failure_after = [](DType precision, const std::function<void(Subject&)>& change) {
    Subject subject({.precision = precision, .reduced_only = true});
    change(subject);
    for (const ModelComparison& c : subject.check().comparisons) {
      if (!(c.error <= c.bound)) return c.cause + ": " + c.explanation;
    }
    return std::string();
  };
  const std::string key = keys::reduced_grad(kUp);
  EXPECT_EQ(failure_after(DType::kF64, [&](Subject& s) { s.scale(0, key, 1.0 / 3); }),
            "gradient-scaled: the gradient is multiplied by 1/3");
  EXPECT_EQ(failure_after(DType::kBF16, [&](Subject& s) { s.scale(0, key, 2); }),
            "gradient-scaled: the gradient is multiplied by 2");
  EXPECT_EQ(
      failure_after(DType::kF32,
                    [&](Subject& s) { s.snapshot.tensors(0)[key] = *s.snapshot.find(0, keys::weight(kUp)); }),
      ": ");
}

TEST(ModelOracle, CatchesAWrongLoss) {
  for (const double factor : {1.0001, std::nan("")}) {
    Subject subject({});
    subject.scale(1, keys::loss(1), factor);
    EXPECT_THAT(failures(subject.check()), ElementsAre(at("loss", "", 1, 1)));
  }
}

TEST(ModelOracle, LossWeightsMustBeProportionalToTheLabels) {
  Subject subject({.ranks = 1});
  subject.scale(0, keys::loss_weight(0), 1.0 / 3);
  EXPECT_THAT(failures(subject.check()), Contains(at("loss_weight", "", 0, 0)));
  subject.scale(0, keys::loss_weight(1), 1.0 / 3);
  EXPECT_THAT(failures(subject.check()), IsEmpty());
}

TEST(ModelOracle, WithoutLossWeightsEachMicroBatchWeighsTheSame) {
  for (const double masked : {0.0, 0.4}) {
    Subject subject({.ranks = 1, .masked_label_fraction = masked, .reduced_only = true});
    for (const int m : {0, 1}) subject.snapshot.tensors(0).erase(keys::loss_weight(m));
    EXPECT_EQ(failures(subject.check()).empty(), masked == 0);
  }
}

TEST(ModelOracle, AMicroBatchWithoutLabelsMayHaveANanLossButNoGradient) {
  Subject subject({.length = 1});
  subject.scale(0, keys::loss(0), std::nan(""));
  EXPECT_THAT(failures(subject.check()), IsEmpty());
  subject.snapshot.tensors(0)[keys::grad(0, kUp)] = *subject.snapshot.find(0, keys::weight(kUp));
  EXPECT_THAT(failures(subject.check()), ElementsAre(at("gradient", kUp, 0, 0)));
}

TEST(ModelOracle, AMissingGradientFailsUnlessTheParameterIsFrozen) {
  Subject subject({.precision = DType::kBF16});
  subject.snapshot.tensors(1).erase(keys::grad(1, kUp));
  EXPECT_THAT(failures(subject.check()), ElementsAre(at("gradient", kUp, 1, 1)));
  std::erase_if(subject.header.recipe.groups[0].parameters,
                [](const ParameterSpec& p) { return p.name == kUp; });
  EXPECT_THAT(failures(subject.check()), IsEmpty());
}

TEST(ModelOracle, AParameterOutsideTheModelHasNoGradient) {
  Subject subject({});
  subject.header.recipe.groups[0].parameters.push_back({"spare", {}});
  subject.snapshot.tensors(0)[keys::grad(0, "spare")] = Tensor::scalar(0);
  subject.snapshot.tensors(1)[keys::grad(0, "spare")] = Tensor::scalar(1e-20);
  EXPECT_THAT(failures(subject.check()), ElementsAre(at("gradient", "spare", 1, 0)));
}

TEST(ModelOracle, SaysWhetherOverflowWasPossibleAndSkipsWhatOverflowed) {
  EXPECT_FALSE(Subject({.precision = DType::kBF16}).check().overflow_possible);
  Subject subject({.precision = DType::kF16, .loss_scale = 16});
  const size_t compared = subject.check().comparisons.size();
  subject.scale(0, keys::grad(0, kUp), INFINITY);
  EXPECT_EQ(subject.check().comparisons.size(), compared - 1);
  EXPECT_FALSE(subject.check().overflow_possible);
  subject.scale(0, keys::kLossScale, 0x1p16);
  EXPECT_TRUE(subject.check().overflow_possible);
  subject.snapshot.tensors(0).erase(keys::kLossScale);
  EXPECT_TRUE(subject.check().overflow_possible);
}

TEST(ModelOracle, UnderflowIsJudgedAtTheRecordedLossScale) {
  Subject subject({.precision = DType::kF16, .loss_scale = 0x1p-12});
  EXPECT_THAT(failures(subject.check()), IsEmpty());
  subject.scale(0, keys::kLossScale, 0x1p20);
  EXPECT_THAT(failures(subject.check()), Not(IsEmpty()));
}

// With two tokens in the vocabulary, many ranks get the same sample.
TEST(ModelOracle, ErrorsThatRanksShareDoNotAverageOut) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    SubjectSetup setup{.precision = DType::kBF16,
                       .sum_type = DType::kF32,
                       .ranks = 128,
                       .micro_batches = 1,
                       .length = 2,
                       .reduced_only = true,
                       .seed = seed};
    setup.model.vocab_size = 2;
    EXPECT_THAT(failures(Subject(setup).check()), IsEmpty()) << "seed " << seed;
  }
}

TEST(ModelOracle, TermsThatAgreeUnderflowAlike) {
  SubjectSetup setup{.sum_type = DType::kF16,
                     .ranks = 512,
                     .micro_batches = 1,
                     .length = 2,
                     .loss_scale = 0x1p-12,
                     .reduced_only = true};
  setup.model.vocab_size = 2;
  EXPECT_THAT(failures(Subject(setup).check()), IsEmpty());
}

// At width 1, the residual stream of some token often passes within rounding of 0.
TEST(ModelOracle, NearANormsPoleThereIsNoBound) {
  int unbounded = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    SubjectSetup setup{.precision = DType::kBF16, .seed = seed};
    setup.model.hidden_size = 1;
    const ModelResult result = Subject(setup).check();
    EXPECT_THAT(failures(result), IsEmpty()) << "seed " << seed;
    unbounded += std::isinf(result.comparisons.front().bound) ? 1 : 0;
  }
  EXPECT_THAT(unbounded, AllOf(Gt(0), Lt(100)));
}

TEST(ModelOracle, LargeTensorsKeepTheirErrorsWhateverTheThreadCount) {
  SubjectSetup setup{.ranks = 1, .length = 60, .reduced_only = true};
  setup.model.intermediate_size = 4000;
  Subject subject(setup);
  std::vector<double> values = subject.snapshot.find(0, keys::reduced_grad(kUp))->values();
  values[50000] += 1e-3 * std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  subject.snapshot.tensors(0)[keys::reduced_grad(kUp)] = Tensor::from(values, {4000, 16});

  std::vector<std::string> reports;
  const ModelResult one = subject.check();
  const ModelResult three = check_model(subject.header, {0, subject.snapshot, subject.snapshot}, 3,
                                        [&](std::string_view text) { reports.emplace_back(text); });
  EXPECT_THAT(reports, Contains("calibration of rank 0, micro-batch 1: backward, layer 2 of 2"));
  EXPECT_THAT(failures(one), ElementsAre(at("reduced_gradient", kUp, -1, -1)));
  ASSERT_EQ(one.comparisons.size(), three.comparisons.size());
  for (size_t i = 0; i < one.comparisons.size(); ++i) {
    EXPECT_EQ(one.comparisons[i].error, three.comparisons[i].error);
    EXPECT_EQ(one.comparisons[i].bound, three.comparisons[i].bound);
    if (one.comparisons[i].parameter == kUp) {
      EXPECT_NEAR(one.comparisons[i].error, 1e-3, 3e-5);
    }
  }
}

TEST(ModelOracle, WhatCannotBeRecomputedIsAGap) {
  const auto gap_after = [](const std::function<void(Subject&)>& change) {
    Subject subject({});
    change(subject);
    return subject.check().gap;
  };
  EXPECT_EQ(gap_after([](Subject&) {}), "");
  EXPECT_THAT(gap_after([](Subject& s) { s.header.model.reset(); }), HasSubstr("no model"));
  EXPECT_THAT(gap_after([](Subject& s) { s.header.partial = true; }), HasSubstr("partial"));
  EXPECT_THAT(gap_after([](Subject& s) { s.snapshot.tensors(1).erase("labels/1"); }), HasSubstr("labels/1"));
  EXPECT_THAT(gap_after([](Subject& s) { s.snapshot.tensors(0).erase(keys::weight(kUp)); }), HasSubstr(kUp));
}

TEST(ModelOracle, RefusesTensorsThatDoNotFitTheModel) {
  const auto tokens = [](int64_t value, int64_t length) {
    return Tensor::from(std::vector<int64_t>(length, value), {1, length});
  };
  const std::vector<std::pair<std::string, Tensor>> cases = {{"input_ids/0", tokens(23, 10)},
                                                             {"input_ids/0", tokens(kIgnoredLabel, 10)},
                                                             {"input_ids/0", Tensor::scalar(1)},
                                                             {"labels/0", tokens(-1, 10)},
                                                             {"labels/0", tokens(1, 9)},
                                                             {"loss/0", tokens(1, 2)},
                                                             {"loss_scale", Tensor::scalar(0)},
                                                             {keys::weight(kUp), Tensor::scalar(1)},
                                                             {keys::grad(0, kUp), Tensor::scalar(1)}};
  for (const auto& [key, tensor] : cases) {
    Subject subject({});
    subject.snapshot.tensors(0)[key] = tensor;
    EXPECT_THAT([&] { subject.check(); },
                ThrowsMessage<InputError>(AllOf(HasSubstr(subject.snapshot.origin(0)), HasSubstr(key))));
  }
}

}  // namespace
}  // namespace lockstep::oracles
