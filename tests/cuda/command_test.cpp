// `--backend cuda` as a user meets it: without the module, without a GPU, and on the emulator's two GPUs.
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>

#include "cuda/emulated_gpus.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

std::vector<std::string> on_cuda(const char* command, std::vector<std::string> options) {
  options.insert(options.begin(),
                 {command, "--backend", "cuda", "--model", fixture("demo/model.json"), "--config",
                  fixture("demo/zero2-muon.json"), "--seq-len", "6", "--steps", "2", "--json"});
  return options;
}

void expect_unavailable(const std::string& variable, const std::string& reason) {
  const Outcome run = run_with(variable, on_cuda("train", {"--ranks", "2"}));
  EXPECT_EQ(run.exit_code, 3);
  EXPECT_EQ(std::count(run.err.begin(), run.err.end(), '\n'), 1) << run.err;
  EXPECT_THAT(run.err, ::testing::ContainsRegex(reason));
  const Outcome doctor = run_with(variable, {"doctor", "--json"});
  EXPECT_EQ(doctor.exit_code, 0);
  EXPECT_EQ(doctor.json()["backends"]["cuda"]["available"], false);
  EXPECT_EQ(doctor.json()["backends"]["cuda"]["detail"], run.json()["error"]);
}

TEST(CudaCommand, SaysInOneLineThatTheModuleIsMissing) {
  const TempDir folder;
  expect_unavailable("LOCKSTEP_CUDA_MODULE=" + (folder.path() / "absent.so").string(), "no CUDA module at");
}

TEST(CudaCommand, SaysInOneLineThatTheModuleIsBroken) {
  const TempDir folder;
  expect_unavailable("LOCKSTEP_CUDA_MODULE=" + folder.write("broken.so", "text").string(), "does not load");
}

TEST(CudaCommand, SaysInOneLineThatThereIsNoGpu) {
  if (!std::filesystem::exists(cuda_emulator())) GTEST_SKIP() << "this build has no CUDA module";
  expect_unavailable("CUDA_VISIBLE_DEVICES=", "no NVIDIA driver|finds no GPU|update the driver");
}

TEST_F(EmulatedGpus, DoctorTrainsOnBoth) {
  const Json::Value cuda = run({"doctor", "--json"}).json()["backends"]["cuda"];
  EXPECT_EQ(cuda["available"], true) << cuda["detail"].asString();
  EXPECT_EQ(cuda["gpus"], 2);
}

TEST_F(EmulatedGpus, OneRankMatchesTheReferenceInFp64) {
  expect_pass(on_cuda("verify", {"--precision", "fp64"}));
}

TEST_F(EmulatedGpus, OverlappedStageThreeMatchesTheReferenceInBf16) {
  expect_pass(on_cuda("verify", {"--ranks", "2", "--set", "zero_optimization.stage=3", "--set",
                                 "zero_optimization.overlap_comm=true", "--set",
                                 "zero_optimization.stage3_param_persistence_threshold=0"}));
}

TEST_F(EmulatedGpus, OverlappedZenFlowMatchesTheReference) {
  expect_pass(
      on_cuda("verify", {"--ranks", "2", "--set", "zero_optimization.offload_optimizer.device=cpu", "--set",
                         "zero_optimization.zenflow={update_interval: 1, overlap_step: true}"}));
}

TEST_F(EmulatedGpus, ACheckpointResumesInAnotherStageAndMidWindow) {
  const TempDir folder;
  const std::string file = folder.write("case.json", R"({"model": {}, "config": {}, "steps": 2, "ranks": 2,
      "restart": {"step": 1, "set": ["zero_optimization.stage=3"]}})");
  expect_pass(on_cuda("verify", {file}));
  expect_pass(on_cuda("verify", {file, "--set", "zero_optimization.offload_optimizer.device=cpu", "--set",
                                 "zero_optimization.zenflow={update_interval: 2, overlap_step: true}"}));
}

TEST_F(EmulatedGpus, MoreRanksThanGpusMustBeAskedFor) {
  const Outcome refused = run(on_cuda("verify", {"--ranks", "3"}));
  EXPECT_EQ(refused.exit_code, 3);
  EXPECT_THAT(refused.err, HasSubstr("--share-gpu"));
  expect_pass(on_cuda("verify", {"--ranks", "3", "--share-gpu", "--precision", "fp32"}));
}

TEST_F(EmulatedGpus, ARunThatCannotFitTheGpuIsRefused) {
  const Outcome outcome = run(on_cuda("train", {"--set", "train_micro_batch_size_per_gpu=1000000"}));
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_THAT(outcome.err, HasSubstr("its GPU has"));
}

TEST_F(EmulatedGpus, OneSessionServesManyFuzzedCases) {
  const TempDir folder;
  expect_pass({"fuzz", "--backend", "cuda", "--cases", "12", "--out", folder.path(), "--json"});
}

}  // namespace
}  // namespace lockstep::testing
