#include "engine/kernels/element_math.h"

#include <gtest/gtest.h>

#include <limits>

namespace lockstep::engine {
namespace {

TEST(ExpNegative, IsWithinTwoRoundingsDownToItsCutOff) {
  for (uint32_t bits = std::bit_cast<uint32_t>(1e-9F); bits <= std::bit_cast<uint32_t>(80.0F); bits += 1009) {
    const float x = -std::bit_cast<float>(bits);
    ASSERT_NEAR(exp_negative(x) / std::exp(double{x}), 1, 2 * 0x1p-24) << x;
  }
}

TEST(ExpNegative, IsExactAtTheEndsAndKeepsNaN) {
  using Limits = std::numeric_limits<float>;
  EXPECT_EQ(exp_negative(0.0F), 1);
  for (const float x : {-80.1F, -1e9F, Limits::lowest(), -Limits::infinity()})
    EXPECT_EQ(exp_negative(x), 0) << x;
  EXPECT_TRUE(std::isnan(exp_negative(Limits::quiet_NaN())));
}

}  // namespace
}  // namespace lockstep::engine
