#include <gmock/gmock.h>

#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

TEST(Repro, EveryPlantedBugIsCaughtAndItsFixPasses) {
  const Outcome outcome = run_lockstep({"repro", "--all", "--json"});
  EXPECT_EQ(outcome.exit_code, 0);
  const Json::Value json = outcome.json();
  EXPECT_EQ(json["bugs"].size(), 40U);
  std::map<std::string, Json::Value> by_name;
  for (const Json::Value& bug : json["bugs"]) {
    EXPECT_TRUE(bug["caught"].asBool() && bug["fixed_passes"].asBool()) << bug.toStyledString();
    by_name[bug["name"].asString()] = bug;
  }
  // Each must fail for its own reason.
  for (const auto& [name, symptom] : std::map<std::string, std::string>{
           {"muon-reduce-scatter-partial-matrix", "cause: muon-partly-reduced-matrix"},
           {"muon-off-under-sharded-init", "cause: wrong-optimizer"},
           {"muon-is-sgd-without-zero", "cause: muon-not-orthogonalised"},
           {"zero2-accum-keeps-last-microbatch", "cause: micro-batches-lost"},
           {"accum-mean-of-means", "cause: micro-batches-unweighted"},
           {"pipeline-accum-scaled-per-stage", "gradient of model.embed_tokens.weight"},
           {"clip-coefficient-inverted", "cause: clip-inverted"},
           {"zero1-overflow-flag-not-shared", "hang after"},
           {"rank-divergent-unused-parameter", "does not match"},
           {"tied-grads-summed-after-scatter", "reduction of model.embed_tokens.weight"},
           {"padding-summed-into-next-parameter", "not finite"},
           {"bucket-refilled-during-reduce", "race on rank"},
           {"reduce-buffer-freed-in-flight", "race on rank"},
           {"reduce-waits-on-wrong-stream", "race on rank"},
           {"expert-grads-missing-from-norm", "grad_norm"},
           {"grouped-gemm-empty-input-gradient", ".experts."},
           {"grouped-gemm-empty-path-sync-hook", "the run crashed"},
           {"zero3-idle-expert-hang", "does not match"},
           {"expert-gradient-scaled-by-ep", ".experts."},
           {"fused-expert-weight-unmapped", "gate_up_proj has no parallel strategy"},
           {"grouped-linear-over-strict-assert", "is_starved"},
           {"aux-loss-counted-on-recompute", "step 0, loss"},
           {"frozen-weight-released-in-recompute", "op.b.count"},
           {"sp-gradient-divided-by-sp-size", "cause: gradient-scaled"},
           {"even-heads-taken-for-uneven", "heads > ranks"},
           {"uneven-sequence-not-rejected", "does not match"},
           {"metric-at-end-of-name-ignored", "but a resume rebuilds []"},
           {"export-ties-to-wrong-tensor", "export of model.embed_tokens.weight"},
           {"shards-merged-in-text-order", "is not what was saved"},
           {"stale-secondary-shard-after-load", "weight/lm_head.weight is not what was saved"},
           {"catch-all-hides-the-error", "came out as bad input"}}) {
    EXPECT_THAT(by_name.at(name)["symptom"].asString(), HasSubstr(symptom)) << name;
  }
}

TEST(Repro, ASavedCaseNeverSwitchesTheBugOn) {
  const TempDir folder;
  const std::string file = folder.path() / "case.json";
  ASSERT_EQ(run_lockstep({"repro", "zero2-accum-keeps-last-microbatch", "--save-case", file}).exit_code, 0);
  EXPECT_EQ(run_lockstep({"verify", file}).exit_code, 0);
  EXPECT_EQ(run_lockstep({"repro", "zero2-accum-keeps-last-microbatch", "--case", file}).exit_code, 0);
  const Outcome elsewhere = run_lockstep({"repro", "muon-is-sgd-without-zero", "--case", file, "--json"});
  EXPECT_EQ(elsewhere.exit_code, 1);
  EXPECT_EQ(elsewhere.json()["bugs"][0]["caught"], false);
}

TEST(Repro, ListsAllAndRefusesOtherNames) {
  const Json::Value list = run_lockstep({"repro", "--list", "--json"}).json();
  for (const Json::Value& bug : list["bugs"])
    EXPECT_THAT(bug["url"].asString(), HasSubstr("https://github.com/"));
  const Outcome unknown = run_lockstep({"repro", "no-such-bug"});
  EXPECT_EQ(unknown.exit_code, 2);
  EXPECT_THAT(unknown.err, HasSubstr("--list"));
  EXPECT_EQ(run_lockstep({"repro"}).exit_code, 2);
}

}  // namespace
}  // namespace lockstep::testing
