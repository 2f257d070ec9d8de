// Kills `lockstep train`, or fills its disk, at each file operation of a save and of the removal after it.
#include <gmock/gmock.h>

#include "support/files.h"
#include "support/interruption.h"
#include "support/saves.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<std::string> train(const fs::path& out, int steps, const char* backend) {
  return {lockstep_binary(),
          "train",
          "--model",
          fixture("demo/model.json"),
          "--config",
          fixture("demo/zero2-muon.json"),
          "--seq-len",
          "8",
          "--ranks",
          "2",
          "--threads",
          "1",
          "--backend",
          backend,
          "--steps",
          std::to_string(steps),
          "--out",
          out,
          "--resume",
          "--save-every",
          "1",
          "--keep-last",
          "1",
          "--json"};
}

// The run has saved step 1, and meets `mishap` while it saves step 2, at every `stride`th operation.
void expect_resumable(Mishap mishap, const char* backend, int stride) {
  constexpr int kSteps = 3;
  const TempDir whole;
  const Json::Value losses = run_program(train(whole.path(), kSteps, backend)).json()["losses"];
  ASSERT_EQ(losses.size(), kSteps);
  const TempDir start;
  ASSERT_EQ(run_program(train(start.path(), 1, backend)).exit_code, 0);

  std::set<int> resumed_steps;
  for (int operation = 1;; operation += stride) {
    SCOPED_TRACE(operation);
    const TempDir temp;
    const fs::path out = fs::canonical(temp.path());
    fs::copy(start.path(), out, fs::copy_options::recursive);
    const std::optional<Outcome> ended = run_interrupted(train(out, 2, backend), out, mishap, operation);
    if (!ended) break;
    if (mishap == Mishap::kFullDisk) {
      EXPECT_EQ(ended->exit_code, 2);
      EXPECT_THAT(ended->err, AllOf(HasSubstr(out.string()), HasSubstr("No space left")));
    } else {
      EXPECT_THAT(ended->exit_code, ::testing::AnyOf(kKilled, 70));  // 70 says that a rank died.
    }

    const Outcome rest = run_program(train(out, kSteps, backend));
    ASSERT_EQ(rest.exit_code, 0) << rest.err;
    const Json::Value json = rest.json();
    const int first = json["first_step"].asInt();
    resumed_steps.insert(first);
    for (int step = first; step < kSteps; ++step) EXPECT_EQ(json["losses"][step - first], losses[step]);
    EXPECT_THAT(names_in(out), ElementsAre("latest", "log.jsonl", "step=3"));
  }
  EXPECT_THAT(resumed_steps, ElementsAre(1, 2));
}

TEST(Crash, AKillAtAnyOperationLeavesACheckpointThatResumes) { expect_resumable(Mishap::kKill, "sim", 1); }

TEST(Crash, SoDoesAFullDisk) { expect_resumable(Mishap::kFullDisk, "sim", 1); }

TEST(Crash, SoDoesTheDeathOfOneProcess) { expect_resumable(Mishap::kKill, "cpu", 9); }

TEST(Crash, SoDoesAFullDiskUnderSeveralProcesses) { expect_resumable(Mishap::kFullDisk, "cpu", 9); }

}  // namespace
}  // namespace lockstep::testing
