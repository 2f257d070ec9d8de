#include "engine.h"

#include "oracles/matchers.h"
#include "oracles/verifier.h"

namespace {

using namespace lockstep::oracles;

Report judge(const Recording& recording) {
  Verifier verifier(recording.header, {});
  for (int step = 0; step < recording.header.steps; ++step)
    verifier.check({step, recording.steps[step], recording.steps[step + 1]});
  return verifier.finish();
}

TEST(Engine, TrainsAsItsRecipeSays) { EXPECT_THAT(judge(train(/*sums_ranks=*/false)), passes()); }

TEST(Engine, IsCaughtSummingItsRanks) {
  const Report report = judge(train(/*sums_ranks=*/true));
  EXPECT_THAT(report, fails_with("gradient-scaled"));
  EXPECT_THAT(report, ::testing::Not(::testing::AnyOf(passes(), fails_with("clip-inverted"))));
}

}  // namespace
