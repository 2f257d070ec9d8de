#include "common/config/known_bugs.h"

#include <set>

#include "common/config/bug_table.h"
#include "common/model_config.h"
#include "refusal.h"

namespace lockstep::testing {
namespace {

std::optional<Exposure> exposure(const std::string& id, const std::string& members,
                                 const std::string& release, const Surroundings& surroundings = {}) {
  const Settings settings = read_settings({"ds.json", json("{" + members + "}")}, surroundings);
  for (const BugMatch& match : match_known_bugs(settings, surroundings, parse_release(release))) {
    if (match.id == id) return match.exposure;
  }
  return std::nullopt;
}

std::string zero(const std::string& members) { return "zero_optimization: {" + members + "}"; }

const std::string kMuon = "optimizer: {type: 'Muon'}, ";
const std::string kAdam = "optimizer: {type: 'Adam'}, ";
const std::string kBf16 = "bf16: {enabled: true}, ";
const std::string kFp16 = "fp16: {enabled: true}, ";
const std::string kWide = "data_types: {grad_accum_dtype: 'fp32'}, ";
const std::string kOffload = "offload_optimizer: {device: 'cpu'}";

// `members` has a `$` that is `hit` in a config with the bug, and `miss` in its nearest one without.
struct BugCase {
  std::string id;
  std::string members;
  std::string hit;
  std::string miss;
  std::string bad_release;
  std::vector<std::string> good_releases;
};

const std::vector<BugCase> kCertainCases = {
    {"muon-reduce-scatter-partial-matrix",
     kMuon + zero("stage: 2, reduce_scatter: $"),
     "null",
     "false",
     "0.19.2",
     {"0.17.5", "0.19.3"}},
    {"muon-is-sgd-without-zero", kMuon + zero("stage: $"), "0", "1", "0.19.5", {"0.20.4"}},
    {"muon-is-sgd-without-zero", kMuon + kBf16 + kWide + zero("stage: $"), "1", "2", "0.17.6", {}},
    {"muon-is-sgd-with-offload", kMuon + zero("stage: 2, $"), kOffload, "", "0.19.2", {"0.19.3"}},
    {"muon-is-sgd-with-offload",
     kMuon + zero("stage: $, reduce_scatter: false, " + kOffload),
     "1",
     "3",
     "0.19.5",
     {}},
    {"muon-is-sgd-without-contiguous-gradients",
     kMuon + zero("stage: 3, reduce_scatter: false, contiguous_gradients: $"),
     "false",
     "true",
     "0.18.9",
     {"0.18.8"}},
    {"muon-orthogonalises-each-micro-batch",
     kMuon + "gradient_accumulation_steps: $, " + zero("stage: 3, reduce_scatter: false"),
     "2",
     "1",
     "0.19.5",
     {}},
    {"muon-clips-the-update",
     kMuon + "gradient_clipping: $, " + zero("stage: 1"),
     "null",
     "0",
     "0.19.3",
     {"0.19.2"}},
    {"muon-clips-the-update",
     kMuon + "gradient_clipping: $, " + zero("stage: 2, " + kOffload),
     "1",
     "0",
     "0.20.4",
     {"0.19.5"}},
    {"muon-fp32-accum-loses-gradients",
     kMuon + kBf16 + kWide + zero("stage: 2, reduce_scatter: $"),
     "true",
     "false",
     "0.20.4",
     {"0.19.2"}},
    {"fp16-stage0-loss-not-scaled", kFp16 + zero("stage: $"), "0", "1", "0.20.4", {"0.18.2"}},
    {"muon-update-divided-by-loss-scale",
     kMuon + "fp16: {enabled: true, loss_scale: $}, " + zero("stage: 2"),
     "0",
     "1",
     "0.19.5",
     {}},
    {"muon-keys-ignored", "optimizer: {type: 'Muon', params: {ns_steps: $}}", "3", "5", "0.19.5", {}},
    {"zero2-accum-keeps-last-microbatch",
     "gradient_accumulation_steps: $, " + zero("stage: 2"),
     "2",
     "1",
     "0.18.2",
     {"0.17.5", "0.18.3"}},
    {"offload-accum-drops-middle-microbatches",
     "gradient_accumulation_steps: $, " + zero("stage: 2, " + kOffload),
     "3",
     "2",
     "0.18.9",
     {"0.15.1", "0.19.0"}},
    {"zero1-fp32-accum-unreduced", kBf16 + kWide + zero("stage: 1, $"), kOffload, "", "0.19.5", {}},
    {"zero2-ignores-accum-dtype",
     kBf16 + kWide + "gradient_accumulation_steps: 2, " + zero("stage: $"),
     "2",
     "3",
     "0.19.5",
     {}},
    {"zero3-predivide-not-undone",
     "gradient_predivide_factor: $, " + zero("stage: 3, reduce_scatter: false"),
     "4",
     "2",
     "0.19.5",
     {}},
    {"clip-coefficient-inverted", "gradient_clipping: $", "1", "0", "0.13.2", {"0.13.1", "0.13.3"}},
    {"zero1-overflow-flag-not-shared", kFp16 + zero("stage: $"), "1", "2", "0.17.6", {"0.17.0", "0.18.0"}},
    {"bf16-stage0-phantom-loss-scale",
     kBf16 + "optimizer: {type: '$'}",
     "SGD",
     "Adam",
     "0.18.5",
     {"0.17.5", "0.18.6"}},
    {"bf16-stage0-adam-one-step-ahead", kBf16 + kAdam + zero("stage: $"), "0", "1", "0.19.5", {}},
    {"padding-summed-into-next-parameter",
     zero("stage: 3, stage3_use_all_reduce_for_fetch_params: $"),
     "true",
     "false",
     "0.19.3",
     {"0.19.4"}},
    {"bucket-refilled-during-reduce",
     zero("stage: 1, overlap_comm: $"),
     "true",
     "false",
     "0.14.2",
     {"0.14.3"}},
    {"reduce-buffer-freed-in-flight",
     zero("stage: 2, overlap_comm: $"),
     "true",
     "false",
     "0.18.9",
     {"0.19.0"}},
    {"zenflow-bookkeeping-bypassed",
     zero("stage: 2, zenflow: $, " + kOffload),
     "{}",
     "null",
     "0.19.1",
     {"0.19.2"}},
    {"sp-gradient-divided-by-sp-size", "sequence_parallel_size: $", "2", "1", "0.14.2", {"0.14.3"}},
    {"zero3-sp-gradient-divided-by-sp-size",
     "sequence_parallel_size: 2, " + zero("stage: $"),
     "3",
     "2",
     "0.19.5",
     {}},
};

TEST(KnownBugs, EachCertainOneNeedsItsConfigAndItsRelease) {
  std::set<std::string> covered;
  for (const BugCase& item : kCertainCases) {
    const auto judge = [&](const std::string& value, const std::string& release) {
      return exposure(item.id, std::string(item.members).replace(item.members.find('$'), 1, value), release,
                      {.ranks = 4});
    };
    EXPECT_EQ(judge(item.hit, item.bad_release), Exposure::kCertain) << item.id;
    EXPECT_FALSE(judge(item.miss, item.bad_release)) << item.id;
    for (const std::string& release : item.good_releases)
      EXPECT_FALSE(judge(item.hit, release)) << item.id << release;
    covered.insert(item.id);
  }
  for (const KnownBug& bug : all_known_bugs()) {
    EXPECT_EQ(covered.contains(std::string(bug.id)), bug.exposure == Exposure::kCertain) << bug.id;
    EXPECT_EQ(bug.condition.empty(), bug.exposure == Exposure::kCertain) << bug.id;
  }
}

TEST(KnownBugs, WhatTheConfigLeavesOpenMakesThemConditional) {
  const std::string straddle = "muon-reduce-scatter-partial-matrix";
  EXPECT_EQ(exposure(straddle, kMuon + zero("stage: 2"), "0.19.2"), Exposure::kCertain);
  EXPECT_FALSE(exposure(straddle, kMuon + zero("stage: 2"), "0.19.2", {.ranks = 1}));
  const std::string lost = "zero2-accum-keeps-last-microbatch";
  EXPECT_EQ(exposure(lost, "gradient_accumulation_steps: 'auto', " + zero("stage: 2"), "0.18.2"),
            Exposure::kConditional);
  const std::string derived = "train_batch_size: 8, train_micro_batch_size_per_gpu: 2, " + zero("stage: 2");
  EXPECT_EQ(exposure(lost, derived, "0.18.2"), Exposure::kConditional);
  EXPECT_EQ(exposure(lost, derived, "0.18.2", {.ranks = 2}), Exposure::kCertain);
  EXPECT_FALSE(exposure(lost, derived, "0.18.2", {.ranks = 4}));
  EXPECT_EQ(
      exposure("zero1-overflow-flag-not-shared", "fp16: {enabled: 'auto'}, " + zero("stage: 1"), "0.17.6"),
      Exposure::kConditional);
}

TEST(KnownBugs, AGranularityThresholdPointsAtLeaves) {
  const std::string id = "zero3-leaf-reduced-too-early";
  EXPECT_EQ(exposure(id, zero("stage: 3, stage3_module_granularity_threshold: 9"), "0.20.4"),
            Exposure::kConditional);
  EXPECT_FALSE(exposure(id, zero("stage: 3, stage3_module_granularity_threshold: 0"), "0.20.4"));
  EXPECT_FALSE(exposure(id, kBf16 + "zero_optimization: null", "0.20.4"));
}

TEST(KnownBugs, AModelSettlesThoseThatDependOnIt) {
  const auto model = [](const std::string& members) {
    return Surroundings{.parameters = listed_parameters(small_llama(members), "model"), .hidden_size = 8};
  };
  const std::string bucket = "muon-is-sgd-above-bucket-size";
  const std::string automatic = kMuon + zero("stage: 3, reduce_scatter: false, reduce_bucket_size: 'auto'");
  EXPECT_EQ(exposure(bucket, automatic, "0.19.5"), Exposure::kConditional);
  EXPECT_EQ(exposure(bucket, automatic, "0.19.5", model("intermediate_size: 9")), Exposure::kCertain);
  EXPECT_FALSE(exposure(bucket, automatic, "0.19.5", model("intermediate_size: 8")));

  const std::string experts = "expert-gradient-scaled-by-ep";
  EXPECT_EQ(exposure(experts, zero("stage: 2"), "0.15.3"), Exposure::kPossible);
  EXPECT_FALSE(exposure(experts, zero("stage: 2"), "0.15.3", model("")));
  EXPECT_EQ(
      exposure(experts, zero("stage: 2"), "0.15.3", model("model_type: 'mixtral', num_key_value_heads: 1")),
      Exposure::kConditional);
}

TEST(KnownBugs, ReleasesAreReadAsPipPrintsThem) {
  for (const char* text : {"0.19.2", "v0.19.2", "0.19.2+abc123", "deepspeed==0.19.2", "0.19.2.post1"}) {
    EXPECT_EQ(parse_release(text), (Release{0, 19, 2})) << text;
  }
  EXPECT_EQ(parse_release("0.19"), (Release{0, 19, 0}));
  for (const char* text : {"", "latest", "19", "0.19.x", "0.19,2", "0.-1.2", "0.99999999999.1"}) {
    EXPECT_THAT(refusal([&] { parse_release(text); }), HasSubstr("--deepspeed")) << text;
  }
}

}  // namespace
}  // namespace lockstep::testing
