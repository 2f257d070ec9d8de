#include <fmt/core.h>
#include <gmock/gmock.h>

#include <pugixml.hpp>
#include <regex>

#include "common/json.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;
using Words = std::vector<std::string>;

class Html : public ::testing::Test {
 protected:
  // Every page must be well formed, and must neither load nor run anything.
  void render(Words words, int exit_code) {
    words.insert(words.end(), {"--html", file_});
    const Outcome outcome = run_lockstep(words);
    ASSERT_EQ(outcome.exit_code, exit_code) << outcome.out << outcome.err;
    ASSERT_TRUE(page_.load_file(file_.c_str()));
    EXPECT_THAT(texts("//script | //img | //link | //iframe | //*[@src or @href or @onload]"), IsEmpty());
    EXPECT_THAT(texts("//style"), ElementsAre(AllOf(Not(HasSubstr("url(")), Not(HasSubstr("@import")))));
  }

  Words texts(const char* xpath) const {
    Words found;
    for (const pugi::xpath_node& node : page_.select_nodes(xpath))
      found.push_back(pugi::xpath_query("string(.)").evaluate_string(node));
    return found;
  }

  Words run_of(int layers, int steps) const {
    const std::string model = fmt::format(R"({{"model_type": "llama", "vocab_size": 200, "hidden_size": 4,
        "intermediate_size": 4, "num_hidden_layers": {}, "num_attention_heads": 1}})",
                                          layers);
    return {"verify",
            "--model",
            dir_.write("model.json", model),
            "--config",
            dir_.write("config.json", R"({"zero_optimization": {"stage": 3}})"),
            "--ranks",
            "2",
            "--seq-len",
            "4",
            "--threads",
            "1",
            "--steps",
            std::to_string(steps)};
  }

  const TempDir dir_;
  const fs::path file_ = dir_.path() / "report.html";
  pugi::xml_document page_;
};

TEST_F(Html, ShowsTheCauseTheFailingTensorAndItsShardBoundary) {
  render({"repro", "muon-reduce-scatter-partial-matrix"}, 0);
  EXPECT_THAT(texts("//*[@class='cause']"), ElementsAre("muon-partly-reduced-matrix"));
  EXPECT_THAT(texts("//*[@class='check fail']"), ElementsAre(HasSubstr("update")));
  const Words failing = texts("//*[@class='strips']/*[@class='over']/preceding-sibling::span[1]");
  ASSERT_THAT(failing, SizeIs(1));
  EXPECT_THAT(texts("//section[div/@class='heat']/p/code"), ElementsAre(failing[0]));
  EXPECT_THAT(texts("//section[h2='Diagnosis']//circle[@class='over']"), SizeIs(2));
  // Of a 16 x 16 matrix, rank 0 owns 96 elements.
  EXPECT_THAT(texts("//*[@class='owners']/div/@title"),
              ElementsAre(HasSubstr("[0, 96)"), HasSubstr("[96, 256)")));
  EXPECT_THAT(texts("//path[@class='edge']/@d"), ElementsAre("M0 6H0V6H16"));
}

TEST_F(Html, MarksTheCulpritsOfARaceAHangAndAMismatch) {
  const char* culprits = "//*[@class='op culprit']";
  render({"repro", "bucket-refilled-during-reduce"}, 0);
  EXPECT_THAT(texts(culprits), ElementsAre(HasSubstr("reduce_scatterwrites gradient buckets"),
                                           HasSubstr("copy_segmentswrites gradient buckets")));
  EXPECT_THAT(texts("//summary"), ElementsAre("rank 0", "rank 1"));
  render({"repro", "zero1-overflow-flag-not-shared"}, 0);
  EXPECT_THAT(texts(culprits), ElementsAre(HasSubstr("is in all_gather"), "waits at a barrier"));
  render({"repro", "zero3-idle-expert-hang"}, 0);
  EXPECT_THAT(texts(culprits), ElementsAre(HasSubstr("is in all_reduce"), HasSubstr("is in reduce_scatter")));
}

TEST_F(Html, UsersTextStaysText) {
  const std::string odd = "</title><b id=\"x\">a & 'b'</b>";
  const fs::path trace = dir_.path() / "<i>&\xff\x01";
  fs::copy(fixture("transformers/fp64-149"), trace, fs::copy_options::recursive);
  Json::Value header = read_json_file(trace / "trace.json");
  header["producer"] = odd;
  header["model_gap"] = odd;
  write_text_file(trace / "trace.json", to_json_text(header));
  const auto expect_text = [&](const Words& words, int exit_code, const std::string& text) {
    render(words, exit_code);
    EXPECT_THAT(texts("//main"), ElementsAre(HasSubstr(text)));
    EXPECT_THAT(texts("//*[@id]"), IsEmpty());
  };
  expect_text({"check", trace}, 0, odd);
  EXPECT_THAT(texts("//*[@class='check unchecked']"), Contains(AllOf(HasSubstr("backward"), HasSubstr(odd))));
  expect_text({"diff", trace, trace}, 0, "<i>&??");
  expect_text({"check", trace / odd}, 2, odd);
  EXPECT_THAT(texts("//h1/span"), ElementsAre("refused"));
}

TEST_F(Html, StaysSmallForManyStepsAndTensors) {
  render(run_of(/*layers=*/6, /*steps=*/150), 0);
  EXPECT_THAT(texts("//*[@class='strips']/*[@class='mono']"),
              AllOf(SizeIs(12), Contains("model.layers.*.mlp.up_proj.weight")));
  EXPECT_THAT(texts("//*[@class='strips']/svg/@viewBox"), ::testing::Each("0 0 38 1"));
  EXPECT_LT(fs::file_size(file_), 100'000);
}

TEST_F(Html, RealProcessesHandTheirFiguresOver) {
  Words words = run_of(1, 2);
  words.insert(words.end(), {"--backend", "cpu"});
  render(words, 0);
  EXPECT_THAT(texts("//*[@class='owners']/div/b"), ElementsAre("rank 0", "rank 1"));
  EXPECT_THAT(texts("//figure//h3"), Contains("update"));
}

TEST_F(Html, DiffShowsTheStageAndWhatToFix) {
  for (const std::string seed : {"1", "2"}) {
    Words words = run_of(1, 1);
    words.insert(words.end(), {"--seed", seed, "--save-trace", dir_.path() / seed});
    ASSERT_EQ(run_lockstep(words).exit_code, 0);
  }
  render({"diff", dir_.path() / "1", dir_.path() / "2"}, 1);
  EXPECT_THAT(texts("//h1"), ElementsAre(HasSubstr("first differ in initial state")));
  EXPECT_THAT(texts("//*[@class='advice']"), Contains(HasSubstr("one checkpoint")));
  EXPECT_THAT(texts("//*[@class='heat']"), SizeIs(1));
}

TEST_F(Html, FuzzShowsEachFailureWithItsCaseAndTheCoverage) {
  render({"fuzz", "--plant", "clip-coefficient-inverted", "--cases", "200", "--threads", "1", "--out",
          dir_.path() / "failures"},
         1);
  EXPECT_THAT(texts("//*[@class='finding']//pre"),
              ElementsAre(HasSubstr(" --case "), HasSubstr("\"gradient_clipping\"")));
  EXPECT_THAT(texts("//*[@class='bar unchecked']"), Contains(HasSubstr("missed")));
}

TEST(Terminal, SuggestsTheFlagOrCommandThatWasMeant) {
  EXPECT_THAT(run_lockstep({"verfy"}).err, HasSubstr("did you mean verify?"));
  EXPECT_THAT(run_lockstep({"verify", "--seq_len=8"}).err, HasSubstr("did you mean --seq-len?"));
  EXPECT_THAT(run_lockstep({"diff", "--hmtl", "page.html"}).err, HasSubstr("did you mean --html?"));
  EXPECT_THAT(run_lockstep({"doctor", "--elephant"}).err,
              AllOf(HasSubstr("--elephant"), Not(HasSubstr("did you mean"))));
}

TEST(Terminal, EveryCommandsHelpHasAnExample) {
  const std::string help = run_lockstep({"--help"}).out;
  const std::regex command("\n  ([a-z]+)  ");
  int count = 0;
  for (std::sregex_iterator match(help.begin(), help.end(), command), end; match != end; ++match, ++count)
    EXPECT_THAT(run_lockstep({match->str(1), "--help"}).out, HasSubstr("Example")) << match->str(1);
  EXPECT_GE(count, 10);
}

TEST(Terminal, ColoursOnlyATerminalThatWantsIt) {
  const std::string trace = fixture("transformers/fp64-149");
  // `script` gives the command a terminal.
  const auto on_terminal = [&](const std::string& no_color) {
    return run_program({"env", "TERM=xterm", "NO_COLOR=" + no_color, "BINARY=" + lockstep_binary(),
                        "TRACE=" + trace, "script", "-qec", R"("$BINARY" check "$TRACE")", "/dev/null"})
        .out;
  };
  EXPECT_THAT(on_terminal(""), HasSubstr("\x1b[32mpass:"));
  EXPECT_THAT(on_terminal("1"), AllOf(HasSubstr("pass:"), Not(HasSubstr("\x1b"))));
  EXPECT_THAT(run_lockstep({"check", trace}).out, AllOf(HasSubstr("pass:"), Not(HasSubstr("\x1b"))));
}

}  // namespace
}  // namespace lockstep::testing
