// Traces that hold only some elements of each tensor, or leave frozen weights to step 0.
#include <gmock/gmock.h>

#include <algorithm>

#include "common/error.h"
#include "common/trace.h"
#include "model_subject.h"
#include "oracles/causes.h"
#include "subject.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::ThrowsMessage;
using namespace oracles::causes;
using oracles::Check;
using oracles::Finding;
using oracles::ModelComparison;
using oracles::Report;
using oracles::Verdict;

// Both ends and the middle, where two ranks' shards meet: about half of all elements.
ElementSample ends_and_middle(int64_t count) {
  ElementSample sample;
  sample.append(0, count / 8);
  sample.append(count * 3 / 8, count * 5 / 8);
  sample.append(count * 7 / 8, count);
  return sample;
}

void take_samples(Recording& recording, bool whole_weights = false) {
  for (const ParameterGroup& group : recording.header.recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters) {
      if (group.optimizer != Optimizer::kMuon)
        recording.header.sampled[parameter.name] = ends_and_middle(element_count(parameter.shape));
    }
  }
  for (MemorySnapshot& snapshot : recording.snapshots) {
    for (int rank = 0; rank < recording.header.world_size; ++rank) {
      for (auto& [key, tensor] : snapshot.tensors(rank)) {
        const ElementSample* sample = recording.header.sample_of(key.substr(key.rfind('/') + 1));
        if (sample != nullptr && !(whole_weights && rank == 0 && key.starts_with("weight/")))
          tensor = sample->gather(tensor);
      }
    }
  }
}

Recording sampled(const Subject& subject) {
  Recording recording = record(subject);
  take_samples(recording);
  return recording;
}

struct OnDisk {
  explicit OnDisk(const Recording& recording) {
    const TraceWriter writer(folder.path());
    for (int64_t step = 0; step < std::ssize(recording.snapshots); ++step)
      writer.write_step(step, recording.header.world_size, recording.snapshots[step]);
    writer.write_header(recording.header);
  }

  Report check(const oracles::VerifierOptions& options = {}) const {
    const TraceReader reader(folder.path());
    oracles::Verifier verifier(reader.header(), options);
    for (int64_t step = 0; step < reader.header().steps; ++step)
      verifier.check({step, *reader.open_step(step), *reader.open_step(step + 1)});
    return verifier.finish();
  }

  TempDir folder;
};

const std::string& gap(const Report& report, Check check) { return report.gaps[static_cast<size_t>(check)]; }

auto all_caused_by(std::string_view cause) {
  return AllOf(Not(IsEmpty()), Each(Field(&Finding::cause, cause)));
}

Subject clipping_subject(Optimizer optimizer = Optimizer::kAdamW) {
  Subject subject = small_subject(optimizer, DType::kF32);
  subject.header.recipe.clip = 0.1;
  subject.header.types_stated = true;
  return subject;
}

TEST(ElementSample, MapsBetweenIndicesAndPositions) {
  const ElementSample sample = ends_and_middle(16);
  EXPECT_EQ(sample.count(), 8);
  std::vector<int64_t> positions, counts;
  for (int64_t index = 0; index < sample.count(); ++index) positions.push_back(sample.position_of(index));
  for (const int64_t position : {0, 2, 5, 7, 10, 16}) counts.push_back(sample.count_before(position));
  EXPECT_THAT(positions, ElementsAre(0, 1, 6, 7, 8, 9, 14, 15));
  EXPECT_THAT(counts, ElementsAre(0, 2, 2, 3, 6, 8));
}

TEST(Sampled, RightTrainersPass) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    Subject subject = random_subject(seed);
    subject.records_norm = true;
    EXPECT_THAT(sampled(subject).verify().findings, IsEmpty()) << "seed " << seed;
  }
}

TEST(Sampled, TheReportStatesTheShareAndCannotMeetAllParameters) {
  for (const bool whole_weights : {false, true}) {
    Recording recording = record(clipping_subject());
    take_samples(recording, whole_weights);
    const OnDisk trace(recording);
    const Report report = trace.check();
    EXPECT_EQ(report.verdict, Verdict::kPass);
    EXPECT_NEAR(report.parameter_share, 0.5, 0.01);
    EXPECT_THAT(to_text(report), HasSubstr("judged for 50"));
    EXPECT_NE(gap(report, Check::kNorm), "");
    EXPECT_EQ(trace.check({.required_checks = {"all-parameters"}}).verdict, Verdict::kUnchecked);
  }
}

TEST(Sampled, ClippingWithoutANormIsUnchecked) {
  Subject subject = clipping_subject();
  subject.records_norm = false;
  EXPECT_THAT(sampled(subject).verify().reason, HasSubstr("needs grad_norm"));
}

TEST(Sampled, AFindingHasThePositionAndShardsOfTheWholeTensor) {
  Recording recording = record(clipping_subject());
  recording.edit(3, 0, keys::state(keys::kExpAvg, "tall"), 290, 1);
  take_samples(recording);
  const Report report = OnDisk(recording).check();
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].element, 290);
  EXPECT_THAT(report.findings[0].shards,
              ElementsAre(Field(&oracles::Shard::end, 150), Field(&oracles::Shard::end, 299)));
}

TEST(Sampled, FaultsKeepTheirCauses) {
  const std::pair<Fault, std::string_view> faults[] = {{Fault::kOwnShardUnreduced, kGradientNotReduced},
                                                       {Fault::kKeepsLastMicroBatch, kMicroBatchesLost},
                                                       {Fault::kUnweighted, kMicroBatchesUnweighted},
                                                       {Fault::kClipPerShard, kClipByLocalNorm},
                                                       {Fault::kStateLost, kStateLost}};
  for (const auto& [fault, cause] : faults) {
    Subject subject = clipping_subject();
    subject.weighs_tokens = true;
    subject.fault = fault;
    EXPECT_THAT(sampled(subject).verify().findings, all_caused_by(cause)) << cause;
  }
  Subject doubled = clipping_subject(Optimizer::kMuon);
  doubled.gradient_scale = 2;
  EXPECT_THAT(sampled(doubled).verify().findings, all_caused_by(kGradientScaled));
}

TEST(Sampled, BadSamplesAreRefused) {
  const auto refusal = [](const Recording& recording, const char* text) {
    EXPECT_THAT([&] { OnDisk(recording).check(); }, ThrowsMessage<InputError>(HasSubstr(text)));
  };
  Recording muon = sampled(clipping_subject(Optimizer::kMuon));
  muon.header.sampled["tall"] = ends_and_middle(299);
  refusal(muon, "not elementwise");
  Recording beyond = sampled(clipping_subject());
  beyond.header.sampled["bias"].append(9, 10);
  refusal(beyond, "beyond the parameter's shape [9]");
  Recording whole = record(clipping_subject());
  whole.header.sampled["tall"] = ends_and_middle(299);
  refusal(whole, "\"sampled\" in trace.json says [149]");
}

TEST(Frozen, AWeightOfStepZeroMustNotHaveMovedWhereItReturns) {
  Recording recording = record(clipping_subject());
  for (const int64_t step : {0, 3})
    recording.snapshots[step].tensors(0)["weight/base"] = Tensor::from(std::vector(16, 0.5), {4, 4});
  EXPECT_EQ(OnDisk(recording).check().verdict, Verdict::kPass);
  recording.edit(3, 0, "weight/base", 14, 0.25);
  const auto moved = ElementsAre(AllOf(Field(&Finding::quantity, "frozen"), Field(&Finding::element, 14)));
  EXPECT_THAT(OnDisk(recording).check().findings, moved);

  Tensor& last = recording.snapshots[3].tensors(0).at("weight/base");
  last = (recording.header.sampled["base"] = ends_and_middle(16)).gather(last);
  EXPECT_THAT(OnDisk(recording).check().findings, moved);
}

// A right step of a model, with the norm of its whole gradient.
oracles::Subject sampled_model(const oracles::SubjectSetup& setup) {
  oracles::Subject subject(setup);
  double squares = 0;
  for (const ParameterSpec& parameter : setup.model.parameters()) {
    for (const double value : subject.snapshot.tensors(0).at(keys::reduced_grad(parameter.name)).values())
      squares += value * value;
  }
  subject.snapshot.tensors(0)[keys::kGradNorm] = Tensor::scalar(std::sqrt(squares));
  Recording recording = {subject.header, {subject.snapshot}};
  take_samples(recording, /*whole_weights=*/true);
  subject.header = recording.header;
  subject.snapshot = recording.snapshots[0];
  return subject;
}

TEST(SampledModel, RightTrainersPass) {
  for (const DType precision : {DType::kF64, DType::kF32, DType::kBF16, DType::kF16}) {
    for (uint64_t seed = 0; seed < 100; ++seed) {
      const oracles::ModelResult result = sampled_model(oracles::random_setup(seed, precision)).check();
      EXPECT_THAT(result.comparisons, Contains(Field(&ModelComparison::quantity, "grad_norm")));
      EXPECT_THAT(failures(result), IsEmpty()) << name_of(precision) << " seed " << seed;
    }
  }
}

TEST(SampledModel, AWrongSampleOrNormFails) {
  const std::string up = "model.layers.0.mlp.up_proj.weight";
  for (const bool reduced_only : {false, true}) {
    oracles::Subject gradient = sampled_model({.reduced_only = reduced_only});
    gradient.scale(0, reduced_only ? keys::reduced_grad(up) : keys::grad(1, up), 1.001);
    EXPECT_THAT(failures(gradient.check()), ElementsAre(HasSubstr(up)));
    oracles::Subject norm = sampled_model({.reduced_only = reduced_only});
    norm.scale(0, keys::kGradNorm, 1.001);
    EXPECT_THAT(failures(norm.check()), ElementsAre(HasSubstr("grad_norm")));
    EXPECT_THAT(norm.check().comparisons, Contains(Field(&ModelComparison::cause, kNormMisreported)));
  }
}

TEST(SampledModel, ASampledWeightIsAGap) {
  oracles::Subject subject = sampled_model({});
  Tensor& weight = subject.snapshot.tensors(0).at("weight/model.norm.weight");
  weight = subject.header.sampled.at("model.norm.weight").gather(weight);
  EXPECT_THAT(subject.check().gap, HasSubstr("only a sample of weight/model.norm.weight"));
}

TEST(ModelGap, TheUpdateIsJudgedAndTheReasonGiven) {
  Recording recording = record(clipping_subject());
  recording.header.model_gap = "dropout is active";
  const Report report = OnDisk(recording).check();
  EXPECT_EQ(report.verdict, Verdict::kPass);
  EXPECT_EQ(gap(report, Check::kBackward), "dropout is active");
}

}  // namespace
}  // namespace lockstep::testing
