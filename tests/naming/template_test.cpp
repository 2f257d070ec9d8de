#include <cmath>

#include "common/checkpoint/name_template.h"
#include "common/refusal.h"

namespace lockstep::checkpoint {
namespace {

using namespace lockstep::testing;

const Metrics kValues = {{"step", int64_t{100}}, {"epoch", int64_t{3}}, {"val_loss", 2.34561}};

TEST(NameTemplate, FormatsAsLightningDoes) {
  const auto name = [](const char* text) { return NameTemplate(text).format(kValues); };
  EXPECT_EQ(name("{step}"), "step=100");
  EXPECT_EQ(name("gpt--{val_loss:.4f}-{epoch:02d}"), "gpt--val_loss=2.3456-epoch=03");
  EXPECT_EQ(name("{val_loss:.2e}_{step:.1f}"), "val_loss=2.35e+00_step=100.0");
  EXPECT_EQ(name("loss={val_loss}"), "loss=2.34561");
}

TEST(NameTemplate, DivergedLossesKeepNamesShort) {
  const NameTemplate pattern("{x:08.4f}");
  EXPECT_EQ(pattern.format({{"x", -std::nan("")}}), "x=nan");
  EXPECT_EQ(pattern.format({{"x", -HUGE_VAL}}), "x=-inf");
  EXPECT_EQ(pattern.format({{"x", 1e300}}), "x=1e+300");
}

TEST(NameTemplate, RefusesAtStartUp) {
  const auto problem = [](const std::string& text) {
    return refusal([&] { NameTemplate(text).check(kValues); });
  };
  EXPECT_EQ(problem("a-{step:08d}-{val_loss:+.3g}"), "(not refused)");
  EXPECT_THAT(problem("{acc}"), HasSubstr("has only epoch, step, val_loss"));
  EXPECT_THAT(problem("{val_loss:d}"), HasSubstr("not an integer"));
  EXPECT_THAT(problem(std::string(250, 'a')), HasSubstr("240 bytes"));
  for (const char* text : {"", "{step", "step}", "{{step}}", "{}", "{step}{step}", "{step:x}", "{step:.f}",
                           "{step:.2d}", "{step:100d}", "{step:005d}", "{val_loss:.99f}", "../{step}",
                           "a/{step}", ".{step}", "{step} ", "a\n{step}"}) {
    EXPECT_THAT(problem(text), HasSubstr("the name template")) << text;
  }
}

TEST(NameTemplate, ReadsBareValuesAndOddKeys) {
  const Metrics expected = {{"epoch", int64_t{3}}, {"val/top-1", -0.52}};
  const NameTemplate pattern("{epoch:02d}-{val/top-1:.2f}");
  EXPECT_EQ(pattern.parse("03--0.52"), expected);
  EXPECT_EQ(pattern.parse("epoch=03-val/top-1=-0.52"), expected);
  EXPECT_EQ(pattern.parse("03--0.52-backup"), std::nullopt);
}

TEST(NameTemplate, TwoReadingsAreNone) {
  const NameTemplate pattern("{epoch:02d}{loss:.2f}");
  EXPECT_EQ(pattern.parse("030.52"), (Metrics{{"epoch", int64_t{3}}, {"loss", 0.52}}));
  EXPECT_EQ(pattern.parse("1210.52"), std::nullopt);
}

}  // namespace
}  // namespace lockstep::checkpoint
