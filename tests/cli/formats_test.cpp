// What users stored must open in every later release. The files under fixtures/formats/ are never rewritten.
#include <gmock/gmock.h>

#include "common/case.h"
#include "common/checkpoint/saved.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

Json::Value losses_of(std::vector<std::string> arguments) {
  arguments.emplace_back("--json");
  const Outcome outcome = run_lockstep(arguments);
  EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
  return outcome.json()["losses"];
}

// The case ran for all its steps to give the trace, and for the first two to give the checkpoint.
TEST(Formats, EveryReleasedVersionOpensAndMeansTheSame) {
  for (int version = 1; version <= std::max(kCaseFormat, checkpoint::kFormat); ++version) {
    const fs::path folder = fixture("formats/" + std::to_string(version));
    const Json::Value recorded = losses_of({"check", folder / "trace"});
    const Json::Value replayed = losses_of({"verify", folder / "case.json"});
    const Json::Value resumed =
        losses_of({"verify", folder / "case.json", "--resume-from", folder / "checkpoint", "--ranks", "3"});
    ASSERT_EQ(recorded.size(), 5U);
    ASSERT_EQ(replayed.size(), 5U);
    ASSERT_EQ(resumed.size(), 3U);
    for (int step = 0; step < 5; ++step)
      EXPECT_NEAR(replayed[step].asDouble(), recorded[step].asDouble(), 1e-9);
    for (int step = 2; step < 5; ++step)
      EXPECT_NEAR(resumed[step - 2].asDouble(), recorded[step].asDouble(), 1e-9);
  }
}

}  // namespace
}  // namespace lockstep::testing
