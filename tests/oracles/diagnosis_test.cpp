// Each known cause is named when a trainer has that fault, and can then be allowed.
#include <gmock/gmock.h>

#include <set>

#include "common/error.h"
#include "oracles/causes.h"
#include "subject.h"

namespace lockstep::testing {
namespace {

using namespace oracles::causes;
using oracles::Report;
using oracles::Verdict;

struct Planted {
  std::string_view cause;
  Optimizer optimizer;
  Fault fault = Fault::kNone;
  void (*prepare)(Subject&) = nullptr;   // Changes what is asked for.
  void (*depart)(Subject&) = nullptr;    // Changes only what the trainer does.
  void (*tamper)(Recording&) = nullptr;  // Changes the record.
};

void clips(Subject& s) { s.header.recipe.clip = 0.1; }
void has_unused(Subject& s) { s.unused = "wide"; }
void overflows(Subject& s) { s.overflow_step = 2; }
void zenflow(Subject& s) { use_zenflow(s); }
ParameterGroup& matrices(Subject& s) { return s.header.recipe.groups[0]; }

void skip_last_step(Recording& r) {
  for (int rank = 0; rank < r.header.world_size; ++rank) r.edit(2, rank, keys::kSkipped, 0, 1);
  r.snapshots[3] = r.snapshots[2];
}

void keep_old_weight(Recording& r) {
  for (int rank = 0; rank < r.header.world_size; ++rank)
    r.snapshots[3].tensors(rank)["weight/wide"] = r.snapshots[2].tensors(rank)["weight/wide"];
}

void double_norms(Recording& r) {
  for (int64_t step = 0; step < r.header.steps; ++step) {
    for (int rank = 0; rank < r.header.world_size; ++rank)
      r.edit(step, rank, keys::kGradNorm, 0, 2 * r.snapshots[step].tensors(rank)[keys::kGradNorm].item());
  }
}

std::vector<Planted> planted() {
  using enum Optimizer;
  constexpr Fault kNone = Fault::kNone;
  return {
      {kMicroBatchesLost, kAdamW, Fault::kKeepsLastMicroBatch},
      {kMicroBatchesLost, kSgd, Fault::kDropsSecondMicroBatch,
       [](Subject& s) { s.header.micro_batches = 4; }},
      {kMicroBatchesUnweighted, kAdamW, Fault::kUnweighted, [](Subject& s) { s.weighs_tokens = true; }},
      {kRanksLost, kAdamW, Fault::kDropsLastRank, [](Subject& s) { s.header.world_size = 3; }},
      {kGradientNotReduced, kAdamW, Fault::kOwnShardUnreduced},
      {kGradientNotReduced, kSgd, Fault::kNeverSynced},
      {kGradientScaled, kAdamW, kNone, nullptr, [](Subject& s) { s.gradient_scale = 0.5; }},
      {kGradientScaled, kMuon, kNone, clips, [](Subject& s) { s.gradient_scale = 3; }},
      {kGradientStale, kAdamW, Fault::kStaleWhenUnused, has_unused},
      {kGradientNotCleared, kAdamW, Fault::kNotCleared},
      {kClipSkipped, kSgd, kNone, clips, [](Subject& s) { s.header.recipe.clip = 0; }},
      {kClipInverted, kSgd, Fault::kClipInverted, [](Subject& s) { s.header.recipe.clip = 10; }},
      {kClipByLocalNorm, kSgd, Fault::kClipPerShard, clips},
      {kClipByWrongNorm, kSgd, Fault::kNormOfFirstTensor, clips},
      {kClipAfterOrthogonalisation, kMuon, Fault::kClipAfterOrthogonalisation, clips},
      {kClipAfterOrthogonalisation, kMuon, Fault::kClipAfterOrthogonalisation, clips,
       [](Subject& s) { s.reports_true_norm = true; }},
      {kClipByLocalNorm, kSgd, Fault::kClipPerShard, clips, [](Subject& s) { s.reports_true_norm = true; }},
      {kGradientScaled, kAdamW, Fault::kHalvedAfterClipping, clips},
      {kNormAfterOrthogonalisation, kMuon, Fault::kNormAfterOrthogonalisation},
      {kNormAfterClipping, kAdamW, Fault::kNormAfterClipping, clips},
      {kNormMisreported, kSgd, kNone, nullptr, nullptr, double_norms},
      {kWrongOptimizer, kMuon, kNone, nullptr,
       [](Subject& s) {
         matrices(s).optimizer = kAdamW;
         s.header.rates[0] = s.header.rates[1];
       }},
      {kWrongDecay, kAdam, kNone, nullptr, [](Subject& s) { matrices(s).optimizer = kAdamW; }},
      {kWrongDecay, kAdamW, kNone, nullptr, [](Subject& s) { matrices(s).weight_decay = 0; }},
      {kWrongNesterov, kSgd, kNone, nullptr, [](Subject& s) { matrices(s).nesterov = true; }},
      {kWrongBiasCorrection, kAdamW, kNone, nullptr, [](Subject& s) { matrices(s).bias_correction = false; }},
      {kWrongUnusedRule, kAdamW, kNone, has_unused,
       [](Subject& s) { s.header.recipe.unused = Recipe::Unused::kSkip; }},
      {kCounterOffset, kAdamW, kNone, nullptr, [](Subject& s) { s.counter_offset = 1; }},
      {kScheduleOffset, kAdamW, kNone, nullptr,
       [](Subject& s) {
         s.header.rates[0] = {0.03, 0.01, 0.01};
       }},
      {kStateLost, kAdamW, Fault::kStateLost},
      {kUpdateMissing, kAdamW, kNone, nullptr,
       [](Subject& s) {
         s.header.rates[1] = {0, 0, 0};
       }},
      {kUpdateScaled, kAdamW, kNone, nullptr,
       [](Subject& s) {
         s.header.rates[0] = {0.04, 0.06, 0.02};
       }},
      {kMuonNotOrthogonalised, kMuon, Fault::kNoOrthogonalisation},
      {kMuonPartlyReduced, kMuon, Fault::kPartlyReducedMatrix},
      {kMuonPerMicroBatch, kMuon, Fault::kMuonPerMicroBatch},
      {kMuonSettings, kMuon, kNone, nullptr, [](Subject& s) { matrices(s).ns_steps = 2; }},
      {kMuonShapeFactor, kMuon, kNone, nullptr,
       [](Subject& s) { matrices(s).shape_factor = ShapeFactor::kMatchRmsAdamW; }},
      {kPrecisionLost, kAdamW, kNone, [](Subject& s) { s.header.types_stated = true; },
       [](Subject& s) { s.header.recipe.types.state = DType::kBF16; }},
      {kOverflowNotSkipped, kAdamW, Fault::kOverflowIgnored, overflows},
      {kOverflowNotShared, kAdamW, kNone, overflows, nullptr,
       [](Recording& r) { r.edit(2, 1, keys::kSkipped, 0, 0); }},
      {kSkipWithoutOverflow, kAdamW, kNone, nullptr, nullptr, skip_last_step},
      {kWeightNotRefreshed, kAdamW, kNone, nullptr, nullptr, keep_old_weight},
      {kZenFlowColumns, kAdamW, Fault::kWrongColumn, zenflow},
      {kZenFlowBoundary, kAdamW, Fault::kEarlyBoundary, zenflow},
      {kZenFlowMean, kAdamW, Fault::kSumNotMean, zenflow},
      {kZenFlowStaleness, kAdamW, Fault::kWeightsTooOld, zenflow},
  };
}

Recording record_planted(const Planted& bug, Subject subject) {
  if (bug.prepare != nullptr) bug.prepare(subject);
  const RunHeader asked = subject.header;
  subject.fault = bug.fault;
  if (bug.depart != nullptr) bug.depart(subject);
  Recording recording = record(subject);
  recording.header = asked;
  if (bug.tamper != nullptr) bug.tamper(recording);
  return recording;
}

void expect_named(const Planted& bug, const Subject& subject) {
  const Recording recording = record_planted(bug, subject);
  const Report report = recording.verify();
  ASSERT_EQ(report.verdict, Verdict::kFail) << bug.cause;
  EXPECT_EQ(report.findings.front().cause, bug.cause) << to_text(report);
  const Report allowed = recording.verify({.allowed_causes = {std::string(bug.cause)}});
  // Nothing excuses weights that are not finite.
  EXPECT_EQ(allowed.verdict == Verdict::kFail, bug.cause == kOverflowNotSkipped) << bug.cause << "\n"
                                                                                 << to_text(allowed);
}

TEST(Diagnosis, EveryCauseIsPlanted) {
  // These need a model, and ModelTraces plants them.
  std::set<std::string_view> causes = {kDocumentsLeak, kMaskIgnored, kPositionsIgnored};
  for (const Planted& bug : planted()) causes.insert(bug.cause);
  EXPECT_THAT(causes, ::testing::UnorderedElementsAreArray(kAll));
}

TEST(Diagnosis, NamesEachCauseInBf16) {
  for (const Planted& bug : planted()) expect_named(bug, small_subject(bug.optimizer, DType::kBF16));
}

TEST(Diagnosis, NamesEachCauseInFp32WithAReducedGradient) {
  for (const Planted& bug : planted()) {
    if (bug.cause == kWeightNotRefreshed) continue;  // There is no master.
    Subject subject = small_subject(bug.optimizer, DType::kF32);
    subject.records_reduced = true;
    expect_named(bug, subject);
  }
}

TEST(Diagnosis, NamesEachCauseInFp32WithoutRecordedState) {
  for (const Planted& bug : planted()) {
    if (bug.cause == kWeightNotRefreshed || bug.cause == kPrecisionLost || bug.prepare == zenflow) continue;
    Subject subject = small_subject(bug.optimizer, DType::kF32);
    subject.records_state = false;
    expect_named(bug, subject);
  }
}

// Here the wide bound of a partly reduced matrix fits as well.
TEST(Diagnosis, PrefersTheCloserOfTwoFits) {
  for (const Planted& bug : planted()) {
    if (bug.cause != kWrongOptimizer && !bug.cause.starts_with("muon")) continue;
    Subject subject = small_subject(bug.optimizer, DType::kBF16);
    subject.gradients = Gradients::kSteep;
    subject.records_state = false;
    expect_named(bug, subject);
  }
}

TEST(Diagnosis, InventsNoCauseForAnUnknownFault) {
  Recording recording = record(small_subject(Optimizer::kAdamW, DType::kF32));
  recording.header.recipe.groups[0].eps = 0.01;
  const Report report = recording.verify();
  ASSERT_EQ(report.verdict, Verdict::kFail);
  for (const oracles::Finding& finding : report.findings) EXPECT_EQ(finding.cause, "") << to_text(report);
}

TEST(Diagnosis, BlamesNoOtherOptimizerWhileTheRateIsZero) {
  Subject subject = small_subject(Optimizer::kAdamW, DType::kF32);
  for (std::vector<double>& rates : subject.header.rates) rates[0] = 0;
  Recording recording = record(subject);
  recording.header.recipe.groups[0].beta1 = 0.3;
  const Report report = recording.verify();
  ASSERT_EQ(report.verdict, Verdict::kFail);
  EXPECT_EQ(report.findings[0].step, 0);
  EXPECT_NE(report.findings[0].cause, kWrongOptimizer) << to_text(report);
}

TEST(Diagnosis, StatesAFactorNearOne) {
  Subject subject = small_subject(Optimizer::kSgd, DType::kF64);
  subject.scaled_step = 0;
  subject.update_scale = 1 - 3e-10;
  EXPECT_THAT(to_text(record(subject).verify()), ::testing::HasSubstr("multiplied by 1 - 3e-10"));
}

TEST(Diagnosis, AnAllowedCauseHidesNoOtherFault) {
  Subject subject = small_subject(Optimizer::kAdamW, DType::kF32);
  subject.counter_offset = 1;
  subject.scaled_step = 1;
  subject.update_scale = 1.01;
  const Recording recording = record(subject);
  const Report report = recording.verify({.allowed_causes = {std::string(kCounterOffset)}});
  ASSERT_EQ(report.findings.size(), 1) << to_text(report);
  EXPECT_EQ(report.findings[0].parameter, "wide");
  EXPECT_EQ(report.findings[0].step, 1);
  EXPECT_GT(report.allowed.at(std::string(kCounterOffset)), 0);
  EXPECT_THROW(recording.verify({.allowed_causes = {"anything"}}), InputError);
}

}  // namespace
}  // namespace lockstep::testing
