// The reference and its bounds against steps that PyTorch really took.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "common/error.h"
#include "common/trace.h"
#include "model_subject.h"
#include "oracles/causes.h"
#include "oracles/verifier.h"
#include "support/files.h"

namespace lockstep::oracles {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

ModelResult check_step(const TraceReader& trace, const RunHeader& header, int64_t step) {
  const std::unique_ptr<Snapshot> snapshot = trace.open_step(step);
  return check_model(header, {step, *snapshot, *snapshot}, 1, {});
}

ModelResult check_fixture(const std::string& name, const std::function<void(ModelSpec&)>& change = {}) {
  const TraceReader trace(testing::fixture("transformers/" + name));
  RunHeader header = trace.header();
  if (change) change(header.model.value());
  return check_step(trace, header, 0);
}

// A snapshot with some tensors added or replaced.
class Edited final : public Snapshot {
 public:
  Edited(const Snapshot& rest, std::map<std::string, Tensor> edits) : rest_(rest), edits_(std::move(edits)) {}

  std::optional<Tensor> find(int rank, const std::string& key) const override {
    return edits_.contains(key) ? edits_.at(key) : rest_.find(rank, key);
  }
  std::string origin(int rank) const override { return rest_.origin(rank); }

 private:
  const Snapshot& rest_;
  std::map<std::string, Tensor> edits_;
};

double worst_error(const ModelResult& result) {
  EXPECT_THAT(result.comparisons, Not(IsEmpty())) << result.gap;
  double worst = 0;
  for (const ModelComparison& comparison : result.comparisons) worst = std::max(worst, comparison.error);
  return worst;
}

// Between them: Llama, Mistral, Qwen2 and Qwen3; linear, llama3 and both kinds of yarn scaling; windows.
TEST(ModelTraces, UnpatchedTransformersInFp64AgreesToFp32) {
  for (const char* name : {"fp64-1", "fp64-118", "fp64-120", "fp64-140", "fp64-149"}) {
    const ModelResult result = check_fixture(name);
    EXPECT_THAT(failures(result), IsEmpty()) << name;
    EXPECT_THAT(result.allowance, HasSubstr("held to fp32")) << name;
    EXPECT_LT(worst_error(result), 1e-5) << name;
  }
}

TEST(ModelTraces, SlightlyOtherModelsDoNotAgree) {
  EXPECT_THAT(failures(check_fixture("fp64-1", [](ModelSpec& m) { m.rope.truncate = true; })),
              Not(IsEmpty()));
  EXPECT_THAT(failures(check_fixture("fp64-118", [](ModelSpec& m) { ++m.sliding_windows[1]; })),
              Not(IsEmpty()));
  EXPECT_THAT(failures(check_fixture("fp64-120", [](ModelSpec& m) { m.rope.high_freq_factor = 3; })),
              Not(IsEmpty()));
  EXPECT_THAT(failures(check_fixture("fp64-149", [](ModelSpec& m) { m.rope.attention_factor = 1; })),
              Not(IsEmpty()));
}

TEST(ModelTraces, RealSixteenBitStepsPass) {
  for (const char* name : {"bf16-120", "fp16-128", "autocast_bf16-123"}) {
    const ModelResult result = check_fixture(name);
    EXPECT_THAT(failures(result), IsEmpty()) << name;
    EXPECT_EQ(result.allowance, "") << name;
    EXPECT_GT(worst_error(result), 1e-4) << name;
  }
}

// In turn: a near-tie that the balancing loss counts otherwise than the router, a balancing gradient that
// cancels in 16 bits, and a micro-batch without labels.
TEST(ModelTraces, RealStepsWithExpertsPass) {
  for (const char* name : {"moe-autocast_bf16-38", "routed-bf16-468", "moe-fp32-31"}) {
    const ModelResult result = check_fixture(name);
    EXPECT_THAT(failures(result), IsEmpty()) << name;
    EXPECT_EQ(result.doubts, 0) << name;
  }
  EXPECT_THAT(check_fixture("routed-bf16-468").allowance, HasSubstr("its own softmax in bf16"));
  EXPECT_THAT(failures(check_fixture("routed-bf16-468", [](ModelSpec& m) { m.experts.renormalise ^= true; })),
              Not(IsEmpty()));
}

TEST(ModelTraces, MasksPositionsDocumentsAndAdaptersAgreeWithTransformersAndPeft) {
  for (const char* name : {"padded-fp64-5", "gapped-fp64-4", "packed-fp64-4", "lora-packed-fp64-1",
                           "lora-fp64-4", "routed-padded-fp64-5"}) {
    const ModelResult result = check_fixture(name);
    EXPECT_THAT(failures(result), IsEmpty()) << name;
    EXPECT_LT(worst_error(result), 1e-5) << name;
  }
  for (const char* name : {"padded-bf16-2", "lora-packed-bf16-1", "routed-padded-bf16-4"})
    EXPECT_THAT(failures(check_fixture(name)), IsEmpty()) << name;
  EXPECT_THAT(check_fixture("padded-bf16-2").allowance, HasSubstr("eager attention"));
  const auto rescale = [](ModelSpec& m) { m.adapters.back().scaling *= 1.5; };
  EXPECT_THAT(failures(check_fixture("lora-packed-bf16-1", rescale)), Not(IsEmpty()));
}

TEST(ModelTraces, ARealLeakBetweenDocumentsIsNamedAndCanBeAllowed) {
  const TraceReader trace(testing::fixture("transformers/leaky-bf16-4"));
  const auto report_with = [&](const VerifierOptions& options) {
    Verifier verifier(trace.header(), options);
    verifier.check({0, *trace.open_step(0), *trace.open_step(1)});
    return verifier.finish();
  };
  EXPECT_THAT(report_with({}).findings,
              AllOf(Not(IsEmpty()), Each(Field(&Finding::cause, causes::kDocumentsLeak))));
  EXPECT_EQ(report_with({.allowed_causes = {std::string(causes::kDocumentsLeak)}}).verdict, Verdict::kPass);
}

// The trainer never saw what is added to its record.
TEST(ModelTraces, WhatATrainerIgnoredIsNamed) {
  const TraceReader trace(testing::fixture("transformers/bf16-120"));
  const std::unique_ptr<Snapshot> recorded = trace.open_step(0);
  const Tensor ids = recorded->find(0, keys::input_ids(0)).value();
  const auto by_row = [&](int64_t (*value)(int64_t)) {
    std::vector<int64_t> values(ids.count());
    for (int64_t row = 0; row < ids.count(); ++row) values[row] = value(row);
    return Tensor::from(values, ids.shape());
  };
  const auto causes_with = [&](std::map<std::string, Tensor> added) {
    const Edited snapshot(*recorded, std::move(added));
    std::vector<std::string_view> names;
    for (const auto& departure : check_model(trace.header(), {0, snapshot, snapshot}, 1, {}).departures)
      names.push_back(departure.cause);
    return names;
  };
  const Tensor alternating = by_row([](int64_t row) { return row % 2; });
  const Tensor spread = by_row([](int64_t row) { return 7 * row; });
  EXPECT_THAT(causes_with({{keys::attention_mask(0), alternating}}), ElementsAre(causes::kMaskIgnored));
  EXPECT_THAT(causes_with({{keys::position_ids(0), spread}}), ElementsAre(causes::kPositionsIgnored));
  EXPECT_THAT(causes_with({{keys::position_ids(0), spread}, {keys::document_ids(0), alternating}}),
              ElementsAre(causes::kDocumentsLeak, causes::kPositionsIgnored));
  EXPECT_THROW(causes_with({{keys::attention_mask(0), spread}}), InputError);
  EXPECT_THROW(causes_with({{keys::document_ids(0), Tensor::scalar(0)}}), InputError);
}

TEST(ModelTraces, AMismatchNearAnUnrecordedTieIsUnchecked) {
  const TraceReader trace(testing::fixture("transformers/moe-autocast_bf16-38"));
  RunHeader header = trace.header();
  header.model->experts.renormalise = false;
  Verifier verifier(header, {});
  verifier.check({0, *trace.open_step(0), *trace.open_step(1)});
  const Report report = verifier.finish();
  EXPECT_EQ(report.verdict, Verdict::kUnchecked);
  EXPECT_THAT(report.reason, HasSubstr("record expert_choices"));
}

TEST(ModelTraces, RoundedRotaryFrequenciesAreAllowedAndNamed) {
  const ModelResult result = check_fixture("cast_bf16-21");
  EXPECT_THAT(failures(result), IsEmpty());
  EXPECT_THAT(result.allowance, HasSubstr("inv_freq"));
}

TEST(ModelTraces, BackwardCountsAsCheckedOnlyIfItsBoundsMeanSomething) {
  const TraceReader trace(testing::fixture("transformers/fp16-128"));
  const auto report_at = [&](double loss_scale) {
    const std::unique_ptr<Snapshot> recorded = trace.open_step(0);
    const Edited before(*recorded, {{keys::kLossScale, Tensor::scalar(loss_scale)}});
    Verifier verifier(trace.header(), {});
    verifier.check({0, before, *trace.open_step(1)});
    return verifier.finish();
  };
  const auto backward = static_cast<size_t>(Check::kBackward);
  const Report sharp = report_at(1);
  EXPECT_EQ(sharp.gaps[backward], "");
  EXPECT_LT(sharp.detectable_gradient_error, 0.05);
  EXPECT_THAT(to_text(sharp), HasSubstr("in a typical gradient"));
  EXPECT_THAT(report_at(0x1p-30).gaps[backward], HasSubstr("larger loss scale"));
}

TEST(ModelTraces, OutsideTracesAgreeAndFp64OnesToFp64) {
  SKIP_WITHOUT_DATA();
  int fp64_steps = 0;
  for (const auto& folder : std::filesystem::directory_iterator(testing::data_dir() / "traces/torch")) {
    const TraceReader trace(folder.path());
    EXPECT_EQ(trace.header().model_gap, "") << folder;
    for (int64_t step = 0; trace.header().model && step < trace.header().steps; ++step) {
      const ModelResult result = check_step(trace, trace.header(), step);
      EXPECT_THAT(failures(result), IsEmpty()) << folder;
      if (trace.header().precision != DType::kF64) continue;
      EXPECT_LT(worst_error(result), 1e-13) << folder;
      ++fp64_steps;
    }
  }
  EXPECT_GT(fp64_steps, 0);
}

}  // namespace
}  // namespace lockstep::oracles
