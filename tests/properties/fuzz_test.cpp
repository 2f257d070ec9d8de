#include <gmock/gmock.h>

#include <csignal>
#include <set>

#include "common/config/guards.h"
#include "common/json.h"
#include "properties/fuzz/agreement.h"
#include "properties/fuzz/edges.h"
#include "properties/fuzz/generator.h"
#include "properties/fuzz/summary.h"
#include "properties/fuzz/variants.h"
#include "support/files.h"

namespace lockstep::properties::fuzz {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::Gt;
using ::testing::HasSubstr;

Space only(const std::vector<std::string>& words) {
  Space space;
  for (const std::string& word : words) space.keep_only(word);
  return space;
}

Campaign campaign_of(const Space& space, CampaignOptions options) {
  const testing::TempDir dir;
  options.folder = dir.path();
  return run_campaign(space, {}, options);
}

// Two ranks, two micro-batches, stage 0 and no overlap.
Case plain_case() {
  return parse_case(parse_json(R"({ranks: 2, steps: 2, seq_len: 4, seed: 1,
      model: {model_type: 'llama', vocab_size: 7, hidden_size: 4, intermediate_size: 6, num_hidden_layers: 1,
              num_attention_heads: 2, initializer_range: 0.25},
      config: {gradient_accumulation_steps: 2, optimizer: {type: 'SGD', params: {lr: 0.25}}}})",
                               "case"),
                    "case");
}

TEST(Fuzz, TheEngineEqualsTheReferenceAtEveryEdge) {
  const Space space;
  const Campaign campaign = campaign_of(space, {.cases = 1500, .threads = 2});
  EXPECT_EQ(campaign.tally.failed, 0) << to_text(campaign);
  EXPECT_THAT(campaign.tally.edges, Each(Gt(0))) << to_text(campaign);
  EXPECT_EQ(campaign.tally.precisions.size(), 4);
  for (const auto& [type, precision] : campaign.tally.precisions) {
    int64_t unchecked = 0;
    for (const auto& [reason, group] : precision.unchecked) unchecked += group.count;
    EXPECT_LE(unchecked * 50, precision.judged + unchecked) << to_text(campaign);
  }
}

TEST(Fuzz, TheOtherPropertiesHold) {
  for (const std::string property : {"plans", "overlap", "replay", "guards", "faults"}) {
    const Space space = only({"property=" + property, "ranks=1|2|3|4|5-6"});
    const Campaign campaign = campaign_of(space, {.cases = 150, .seed = 1});
    EXPECT_EQ(campaign.tally.failed, 0) << to_text(campaign);
    EXPECT_GT(campaign.tally.properties.at(property), 140);
  }
}

TEST(Fuzz, TheResultDoesNotDependOnTheThreads) {
  const Space space;
  const auto result = [&](int threads) {
    const Json::Value json = to_json(campaign_of(space, {.cases = 60, .seed = 2, .threads = threads}));
    return to_json_text(json["precisions"]) + to_json_text(json["coverage"]);
  };
  EXPECT_EQ(result(1), result(3));
}

TEST(Fuzz, ChecksNamesOnSeveralThreadsAtOnce) {
  Space space;
  for (const char* word : {"property=names", "layers=0", "ranks=1"}) space.keep_only(word);
  const Campaign campaign = campaign_of(space, {.cases = 600, .threads = 8});
  EXPECT_GT(campaign.tally.judged, 500);
  EXPECT_EQ(campaign.tally.failed, 0);
}

TEST(Fuzz, FindsAndShrinksEveryPlantedBug) {
  const Space space;
  const testing::TempDir dir;
  for (const Bug& bug : bugs()) {
    const Campaign campaign =
        run_campaign(space, {.bug = &bug}, {.cases = 2000, .failures = 1, .folder = dir.path()});
    ASSERT_EQ(campaign.failures.size(), 1) << bug.name;
    const Failure& failure = campaign.failures.front();
    // Ranks sort alike as text and as numbers up to 10, and 12 is the next count that is drawn.
    EXPECT_LE(failure.shrunk.ranks, bug.name == "shards-merged-in-text-order" ? 12 : 4) << bug.name;
    EXPECT_LE(failure.shrunk.parameters, 200) << bug.name;
    EXPECT_EQ(judge(parse_case(read_json_file(failure.file), failure.file), {}, {}).verdict,
              oracles::Verdict::kPass)
        << bug.name;
  }
}

TEST(FuzzDeathTest, ACaseThatCrashesTheProcessIsSaved) {
  const Plant plant{.applies = [](const Recipe&, const Plan&) { return std::raise(SIGSEGV) == 0; }};
  const Bug bug{.name = "crash", .plant = &plant};
  const testing::TempDir dir;
  const Space space;
  EXPECT_EXIT(run_campaign(space, {.bug = &bug}, {.cases = 1, .folder = dir.path()}),
              ::testing::KilledBySignal(SIGSEGV), "replays with: lockstep .*crash-0-0.json");
  EXPECT_EQ(to_json_text(read_json_file(dir.path() / "crash-0-0.json")["seed"]),
            std::to_string(generate(space, 0, 0).seed));
}

void double_the_rate(Recipe& recipe) { recipe.groups.front().lr *= 2; }

Judgement judge_planted(Property property, bool (*applies)(const Recipe&, const Plan&)) {
  const Plant plant{.applies = applies, .misread = double_the_rate};
  const Bug bug{.plant = &plant};
  return judge(plain_case(), {&property, 1}, {.bug = &bug});
}

TEST(FuzzProperties, EachSeesAFaultThatOnlyItsOtherRunHas) {
  const auto expect_failure = [](Property property, const Judgement& judgement, const char* detail) {
    EXPECT_TRUE(judgement.failed());
    EXPECT_EQ(judgement.property, property);
    EXPECT_THAT(judgement.detail, HasSubstr(detail));
  };
  using enum Property;
  expect_failure(kOverlap,
                 judge_planted(kOverlap, [](const Recipe&, const Plan& plan) { return plan.overlap_comm; }),
                 "differs at step 1");
  expect_failure(kPlans,
                 judge_planted(kPlans, [](const Recipe&, const Plan& plan) { return plan.stage > 0; }),
                 "zero_optimization.stage=");
  static int runs;
  runs = 0;
  expect_failure(kReplay, judge_planted(kReplay, [](const Recipe&, const Plan&) { return ++runs > 1; }),
                 "differs at step 1");
  Case refused = plain_case();
  apply_override(refused.config, "zero_optimization.stage=4");
  expect_failure(kAccepted, judge(refused, {}, {}), "zero_optimization.stage is 4");
}

Recorded record(const Case& spec) {
  const Run run(spec);
  Recorded recorded;
  engine::Job job = run.job();
  job.on_record = recorded.keeper(run);
  run.execute(job, run.simulator(1));
  return recorded;
}

TEST(FuzzProperties, PlansMustShareWeightsSamplesAndGradient) {
  const Recorded a = record(plain_case());
  const Recorded b = record(with_other_plan(properties::Run(plain_case()), /*keep_ranks=*/false).spec);
  EXPECT_EQ(find_disagreement(a, b), "");
  const auto after_scaling = [&](size_t step, const std::string& key, double factor) {
    Recorded changed = b;
    Tensor& tensor = changed.records[step].tensors(0).at(key);
    std::vector<double> values = tensor.values();
    for (double& value : values) value *= factor;
    tensor = is_float(tensor.dtype())
                 ? Tensor::from(values, tensor.shape(), tensor.dtype())
                 : Tensor::from(std::vector<int64_t>(values.begin(), values.end()), tensor.shape());
    return find_disagreement(a, changed);
  };
  EXPECT_THAT(after_scaling(0, keys::weight("model.norm.weight"), 1.001),
              HasSubstr("starts from other values"));
  EXPECT_THAT(after_scaling(1, keys::input_ids(0), 0), HasSubstr("step 1 takes other samples"));
  EXPECT_THAT(after_scaling(0, keys::reduced_grad("lm_head.weight"), 1.001),
              HasSubstr("gradient of lm_head.weight"));
}

TEST(FuzzProperties, EveryGuardThatStopsARunHasABreach) {
  std::set<std::string_view> breached = {"rank-count", "too-many-ranks"};  // No config breaks these.
  const Space space;
  for (const Breach& breach : breaches()) {
    breached.insert(breach.guard);
    for (int64_t index = 0; index < 40; ++index) {
      const Variant variant = with_breach(space.case_of(generate(space, 3, index)), breach);
      try {
        const properties::Run run(variant.spec);
        ADD_FAILURE() << "accepted with " << variant.changes;
      } catch (const InputError& error) {
        ASSERT_EQ(error.guard(), breach.guard) << error.what();
      }
    }
  }
  for (const Guard& guard : all_guards()) {
    if (guard.severity == Severity::kAdvice) continue;
    EXPECT_THAT(breached, Contains(guard.id));
  }
}

TEST(FuzzSpace, EveryCaseUsesTheFeaturesThatOnlyNames) {
  const Space space = only({"zero", "MUON", "hysteresis=1", "direction=train"});
  for (int64_t index = 0; index < 300; ++index) {
    const properties::Run run(space.case_of(generate(space, 4, index)));
    const Recipe& recipe = run.setup().recipe;
    ASSERT_GT(run.setup().plan.stage, 0);
    ASSERT_EQ(recipe.groups.front().optimizer, Optimizer::kMuon);
    ASSERT_EQ(recipe.types.compute, DType::kF16);  // Which hysteresis needs.
    ASSERT_EQ(recipe.loss_scaling.hysteresis, 1);
  }
}

TEST(FuzzSpace, ShrinkingKeepsJustWhatTheFailureNeeds) {
  const Space space;
  const auto fails = [&](const Draw& draw) {
    const Case spec = space.case_of(draw);
    return spec.shape.ranks >= 3 && spec.config.json["optimizer"]["params"]["ns_method"] == "standard";
  };
  int64_t index = 0;
  while (!fails(generate(space, 5, index))) ++index;
  const Draw smallest = shrink(space, generate(space, 5, index), fails);
  std::vector<std::string> kept;
  for (size_t i = 0; i < smallest.values.size(); ++i) {
    const std::string_view name = space.features()[i].row.name;
    if (space.labels_of(smallest)[i] && smallest.values[i] > 0)
      kept.push_back(std::string(name) + "=" + space.label_of(smallest, name));
  }
  EXPECT_THAT(kept, ElementsAre("ranks=3", "optimizer=Muon", "ns_method=standard"));
}

TEST(FuzzCoverage, CountsOnlyPairsThatACaseCanHave) {
  constexpr FeatureRow kRows[] = {{"a", Part::kRun, "0:1 1:1"},
                                  {"b", Part::kRun, "0:1 1:1", "", "a=1"},
                                  {"c", Part::kRun, "0:1", "", "a=0"}};
  const Space space(kRows);
  PairCoverage coverage(space);
  coverage.add({{1, 0, 0}});
  coverage.add({{0, 1, 0}});  // Its b has no effect.
  EXPECT_EQ(coverage.summary().valid, 3);
  EXPECT_THAT(coverage.summary().missed, ElementsAre("a=1,b=1"));
}

TEST(FuzzCoverage, APlainCaseReachesNoEdge) {
  Case spec = plain_case();
  apply_override(spec.config, "gradient_clipping=0");
  EXPECT_THAT(judge(spec, {}, {}).reached, ElementsAreArray(std::vector<bool>(edges().size(), false)));
}

}  // namespace
}  // namespace lockstep::properties::fuzz
