#include <fmt/format.h>
#include <gmock/gmock.h>

#include "common/json.h"
#include "engine/train/saved_state.h"
#include "properties/fuzz/properties.h"
#include "small_run.h"

namespace lockstep::testing {
namespace {

constexpr const char* kOffload = "zero_optimization.offload_optimizer.device=cpu";
constexpr const char* kExperts =
    "{model_type: 'mixtral', num_local_experts: 4, num_experts_per_tok: 2, num_hidden_layers: 1}";

Case zenflow_case(int ranks, const std::string& members) {
  return small_case(ranks,
                    {stage(2), kOffload, "zero_optimization.zenflow={topk_ratio: 0.25, " + members + "}"});
}

Case restarted(Case spec, int64_t steps, Restart restart) {
  spec.shape.steps = steps;
  spec.restart = std::move(restart);
  return spec;
}

// Against the reference, and then against the run without a restart.
void expect_same_bits_from_every_step(const Case& spec, int64_t steps) {
  for (int64_t step = 1; step < steps; ++step) {
    const Case broken = restarted(spec, steps, {step});
    const properties::fuzz::Judgement judgement = properties::fuzz::judge(broken, {}, {});
    EXPECT_EQ(judgement.verdict, oracles::Verdict::kPass)
        << judgement.detail << to_json_text(to_json(broken), false);
  }
}

TEST(Resume, ChangesNoBitInAnyStage) {
  for (int number = 0; number < 4; ++number) {
    expect_same_bits_from_every_step(
        small_case(3, {stage(number), "bf16.enabled=true", "optimizer.type=Muon",
                       "lockstep.frozen_parameters=['*k_proj*']", "scheduler.type=WarmupDecayLR",
                       "scheduler.params={warmup_num_steps: 2, warmup_max_lr: 0.01, total_num_steps: 6}"}),
        4);
  }
}

TEST(Resume, ChangesNoBitOfTheLossScaler) {
  const Case spec =
      small_case(2, {stage(2), "fp16={enabled: true, initial_scale_power: 20, loss_scale_window: 1}"});
  const engine::JobResult whole = verify(restarted(spec, 9, {1})).job;
  ASSERT_TRUE(whole.steps.front().skipped);
  ASSERT_TRUE(std::any_of(whole.steps.begin(), whole.steps.end() - 2,
                          [](const auto& step) { return !step.skipped; }));
  expect_same_bits_from_every_step(spec, 9);
}

TEST(Resume, ChangesNoBitWithExpertsSplitSequencesOrOffload) {
  expect_same_bits_from_every_step(
      with_model(small_case(4, {"lockstep.expert_parallel_size=2", "lockstep.weight_parallel_size=2"}),
                 kExperts),
      3);
  expect_same_bits_from_every_step(
      small_case(
          2, {stage(3), kOffload, "zero_optimization.offload_param.device=cpu", "sequence_parallel_size=2",
              "lockstep.fpdt_chunk_size=4", "lockstep.fpdt_offload=true", "lockstep.recompute=true"}),
      3);
}

TEST(Resume, ChangesNoBitAnywhereInAZenFlowWindow) {
  for (const char* members :
       {"update_interval: 3, overlap_step: true", "update_interval: 'auto', overlap_step: true",
        "update_interval: 2, full_warm_up_rounds: 2, select_strategy: 'step', select_interval: 5"})
    expect_same_bits_from_every_step(zenflow_case(2, members), 8);
}

// The oracle carries its own state over the restart: moments, counters, the scaler, ZenFlow's columns and
// windows.
void expect_same_run_resharded(const Case& spec, int64_t steps, const Restart& restart) {
  const engine::JobResult resharded = expect_fp64_agreement(restarted(spec, steps, restart)).job;
  Case whole = in_fp64(spec);
  whole.shape.steps = steps;
  const std::vector<double> expected = losses(whole);
  ASSERT_EQ(resharded.steps.size(), expected.size());
  for (size_t step = 0; step < expected.size(); ++step)
    EXPECT_NEAR(resharded.steps[step].loss, expected[step], 1e-9);
}

TEST(Reshard, KeepsTheRunFromAnyStageToAny) {
  for (int from = 0; from < 4; ++from) {
    for (int to = 0; to < 4; ++to)
      expect_same_run_resharded(small_case(4, {stage(from), "optimizer.type=Muon"}), 3,
                                {1, 1 + (from + to) % 5, {stage(to)}});
  }
}

TEST(Reshard, KeepsTheRunUnderAnotherExpertLayoutOrFusion) {
  const Case spec =
      with_model(small_case(4, {stage(1), "lockstep.expert_parallel_size=4",
                                "lockstep.expert_capacity_factor=1", "train_micro_batch_size_per_gpu=2"}),
                 kExperts);
  expect_same_run_resharded(
      spec, 3, {1, 3, {"lockstep.expert_parallel_size=3", "lockstep.fuse_expert_weights=false"}});
  expect_same_run_resharded(
      spec, 3, {1, 4, {"lockstep.expert_parallel_size=2", "lockstep.weight_parallel_size=2", stage(0)}});
  expect_same_run_resharded(spec, 3, {1, 1, {"lockstep.expert_parallel_size=1"}});
}

TEST(Reshard, From128RanksTo3InTheMiddleOfAZenFlowWindow) {
  Case spec =
      with_model(zenflow_case(128, "update_interval: 2, overlap_step: true"), "{num_hidden_layers: 1}");
  spec.sample_length = 3;
  expect_same_run_resharded(spec, 5, {3, 3, {stage(3)}});
}

TEST(Reshard, RefusesAnotherBatchOrOtherMaths) {
  for (const auto& [setting, message] : std::vector<std::pair<std::string, std::string>>{
           {"train_micro_batch_size_per_gpu=2", "global batch of 4 samples"},
           {"optimizer.type=Muon",
            "holds master + exp_avg + exp_avg_sq, and this run needs master + momentum"},
           {"lockstep.masked_label_fraction=0.5", "other samples"},
           {"optimizer.params.lr=0.5", "changes the maths"}}) {
    const Case spec = restarted(small_case(2), 2, {1, {}, {setting}});
    EXPECT_THAT([&] { verify(spec); }, ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(message)));
  }
  const Case spec = restarted(zenflow_case(2, "update_interval: 2"), 2,
                              {1, {}, {"zero_optimization.zenflow.update_interval=3"}});
  EXPECT_THAT([&] { verify(spec); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("ZenFlow settings")));
}

TEST(Save, IsSharedAmongTheRanksInEveryStage) {
  for (int number = 0; number < 4; ++number) {
    const properties::Run run(small_case(4, {stage(number)}));
    std::vector<double> written(4);
    double total = 0;
    for (const auto& [name, tensor] : engine::saved_tensors(run.setup())) {
      for (int64_t element = 0; element < element_count(tensor.shape); ++element, ++total)
        ++written.at(tensor.piece_at(element).rank);
    }
    EXPECT_THAT(written, ::testing::Each(::testing::DoubleNear(total / 4, total / 8))) << "stage " << number;
  }
}

}  // namespace
}  // namespace lockstep::testing
