#include <gmock/gmock.h>

#include <fstream>
#include <numeric>
#include <set>

#include "cli/token_file.h"
#include "common/json.h"
#include "support/files.h"
#include "support/process.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;

class TrainingRun : public ::testing::Test {
 protected:
  Words words(const Words& more) const {
    Words all = {"train",
                 "--model",
                 fixture("demo/model.json"),
                 "--config",
                 fixture("demo/zero2-muon.json"),
                 "--seq-len",
                 "8",
                 "--json"};
    all.insert(all.end(), more.begin(), more.end());
    return all;
  }

  Json::Value train(const Words& more) const {
    const Outcome outcome = run_lockstep(words(more));
    EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
    return outcome.json();
  }

  std::string refusal(const Words& more) const {
    const Outcome outcome = run_lockstep(words(more));
    EXPECT_EQ(outcome.exit_code, 2) << outcome.out;
    return outcome.err;
  }

  std::vector<Json::Value> logged(const std::string& kind) const {
    std::vector<Json::Value> events;
    std::ifstream log(out_ / "log.jsonl");
    for (std::string line; std::getline(log, line);) {
      if (const Json::Value event = parse_json(line, "log"); event["event"] == kind) events.push_back(event);
    }
    return events;
  }

  // Runs a script that has the job's command line in "$@", and `started`, which waits for the first step of
  // $job.
  Outcome run_script(const std::string& script, const char* ranks) const {
    fs::remove_all(out_);
    const std::string start = R"(log=$1; shift
      started() { until grep -qs '"event": *"step"' "$log"; do kill -0 $job || exit; sleep 0.05; done; }
    )";
    Words command = {"sh", "-c", start + script, "sh", out_ / "log.jsonl", lockstep_binary()};
    const Words job = words({"--ranks", ranks, "--out", out_, "--steps"});
    command.insert(command.end(), job.begin(), job.end());
    return run_program(command);
  }

  std::set<std::string> checkpoints() const {
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(out_)) {
      if (entry.is_directory()) names.insert(entry.path().filename());
    }
    return names;
  }

  const TempDir folder_;
  const fs::path out_ = folder_.path() / "run";
};

TEST_F(TrainingRun, ResumesOnRealProcessesBitForBit) {
  const Json::Value whole = train({"--ranks", "2", "--steps", "6"});
  train({"--ranks", "2", "--steps", "3", "--out", out_, "--resume", "--save-every", "1", "--val-every", "2"});
  const Json::Value rest = train({"--ranks", "2", "--steps", "6", "--out", out_, "--resume"});
  EXPECT_EQ(rest["first_step"], 3);
  const std::vector<Json::Value> steps = logged("step");
  ASSERT_EQ(steps.size(), 6U);
  for (int step = 0; step < 6; ++step) EXPECT_EQ(steps[step]["loss"], whole["losses"][step]);
  EXPECT_TRUE(train({"--ranks", "2", "--steps", "6", "--out", out_, "--resume"})["losses"].empty());
}

// An epoch is 3 steps. The run stops inside the second, and inside a window.
TEST_F(TrainingRun, ResumesZenFlowThatSelectsByEpochsOfAFile) {
  std::string tokens(160, 0);
  std::iota(tokens.begin(), tokens.end(), 0);
  const fs::path data = folder_.write("tokens.npy", npy_of(tokens, 20));
  const auto losses = [&](const char* epochs, const Words& more) {
    Words all = {
        "train",
        "--json",
        "--backend",
        "sim",
        "--ranks",
        "2",
        "--data",
        data,
        "--model",
        fixture("demo/model.json"),
        "--config",
        fixture("offload/zenflow.json"),
        "--set",
        fmt::format(
            "zero_optimization.zenflow={{select_strategy: 'epoch', select_interval: {}, update_interval: 2}}",
            epochs)};
    all.insert(all.end(), more.begin(), more.end());
    return run_lockstep(all).json()["losses"];
  };
  const Json::Value whole = losses("1", {"--steps", "9"});
  ASSERT_EQ(whole.size(), 9U);
  EXPECT_NE(losses("9", {"--steps", "9"}), whole);
  Json::Value legs = losses("1", {"--steps", "5", "--out", out_});
  for (const Json::Value& loss : losses("1", {"--steps", "9", "--out", out_, "--resume"})) legs.append(loss);
  EXPECT_EQ(legs, whole);
}

TEST_F(TrainingRun, KeepsItsBatchOnOtherRankCounts) {
  const Json::Value whole =
      train({"--backend", "sim", "--precision", "fp64", "--ranks", "4", "--steps", "4"});
  int step = 0;
  for (const char* ranks : {"4", "3", "3", "1"}) {
    const Json::Value leg = train({"--precision", "fp64", "--ranks", ranks, "--steps",
                                   std::to_string(step + 1), "--out", out_, "--resume"});
    ASSERT_EQ(leg["losses"].size(), 1U);
    EXPECT_NEAR(leg["losses"][0].asDouble(), whole["losses"][step++].asDouble(), 1e-9);
  }
}

TEST_F(TrainingRun, KeepsTheBestAndTheNewestAcrossAResume) {
  const Words options = {"--out", out_,     "--resume", "--save-every", "1", "--val-samples",
                         "3",     "--keep", "2",        "--keep-last",  "1", "--mode",
                         "max",   "--name", "{step}",   "--steps"};
  for (const char* steps : {"4", "7"}) {
    Words leg = options;
    leg.emplace_back(steps);
    train(leg);
  }
  std::vector<Json::Value> validations = logged("validation");
  ASSERT_EQ(validations.size(), 7U);
  std::sort(validations.begin(), validations.end(),
            [](const auto& a, const auto& b) { return a["val_loss"] > b["val_loss"]; });
  EXPECT_EQ(checkpoints(), (std::set<std::string>{"step=7", "step=" + validations[0]["step"].asString(),
                                                  "step=" + validations[1]["step"].asString()}));
}

TEST_F(TrainingRun, SavesByTheClock) {
  train({"--out", out_, "--steps", "3", "--save-minutes", "1e-12", "--keep-last", "9"});
  EXPECT_THAT(checkpoints(), ElementsAre("step=1", "step=2", "step=3"));
}

// The shell signals the job once its log shows a step, and tries a second job before that.
TEST_F(TrainingRun, SavesAndStopsOnSigtermAndKeepsOtherJobsOut) {
  for (const char* ranks : {"1", "2"}) {
    const Outcome outcome = run_script(R"("$@" 1000000 & job=$!; started
      "$@" 1 >/dev/null; echo "second job: $?" >&2
      kill -TERM $job; wait $job)",
                                       ranks);
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("second job: 2"), HasSubstr(out_.string() + ": another")));
    const Json::Value json = outcome.json();
    EXPECT_TRUE(json["stopped"].asBool());
    const int done = static_cast<int>(json["losses"].size());
    EXPECT_EQ(train({"--ranks", ranks, "--steps", std::to_string(done + 1), "--out", out_,
                     "--resume"})["first_step"],
              done);
  }
}

TEST_F(TrainingRun, SavesWhenItsTerminalCloses) {
  const Outcome outcome = run_script(
      R"(env --default-signal=HUP "$@" 1000000 & job=$!; started; kill -PIPE $job; kill -HUP $job; wait $job)",
      "1");
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_EQ(checkpoints().size(), 1U);
}

TEST_F(TrainingRun, ResumesRightAfterAKillThatItsRanksOutlive) {
  const Outcome outcome =
      run_script(R"("$@" 1000000 & job=$!; started; kill -KILL $job; "$@" 1 --resume)", "2");
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
}

TEST_F(TrainingRun, KeepsItsLastHealthyCheckpointOnceItHasDiverged) {
  train({"--out", out_, "--steps", "5", "--save-every", "1", "--keep-last", "1", "--precision", "fp32",
         "--set", "optimizer={type: 'SGD', params: {lr: 1e30}}"});
  EXPECT_THAT(checkpoints(), ElementsAre("step=1", "step=5"));
}

TEST_F(TrainingRun, LosesNoBestToAResumeThatRanksInAnotherWay) {
  for (const Words& other : {Words{}, Words{"--val-samples", "2", "--keep", "0"},
                             Words{"--val-samples", "1", "--mode", "max", "--keep", "0"}}) {
    fs::remove_all(out_);
    Words leg = {"--out",       out_, "--resume", "--save-every", "1",
                 "--keep-last", "1",  "--name",   "{step}",       "--steps"};
    Words first = leg;
    first.insert(first.end(), {"1", "--val-samples", "1"});
    train(first);
    leg.emplace_back("3");
    leg.insert(leg.end(), other.begin(), other.end());
    EXPECT_THAT(run_lockstep(words(leg)).err, HasSubstr("they all stay: step=1"));
    EXPECT_THAT(checkpoints(), ElementsAre("step=1", "step=3"));
  }
}

TEST_F(TrainingRun, ACheckpointThatLacksAFileTakesNoPlace) {
  train({"--backend", "sim", "--ranks", "2", "--steps", "2", "--out", out_, "--save-every", "1"});
  fs::remove(out_ / "step=2/rank-1.safetensors");
  EXPECT_THAT(
      run_lockstep({"ckpt", "prune", out_, "--monitor", "step", "--mode", "max", "--keep", "1", "--delete"})
          .out,
      HasSubstr("rank-1.safetensors: it is missing"));
  EXPECT_THAT(checkpoints(), ElementsAre("step=1", "step=2"));
}

TEST_F(TrainingRun, NamesADamagedFileAndLosesNothing) {
  train({"--ranks", "2", "--steps", "2", "--out", out_, "--save-every", "1"});
  std::string bytes = read_bytes(out_ / "step=2/rank-1.safetensors");
  bytes.back() ^= 1;
  folder_.write("run/step=2/rank-1.safetensors", bytes);
  const Words resume = {"--ranks", "2", "--steps", "3", "--out", out_, "--resume"};
  EXPECT_THAT(refusal(resume), AllOf(HasSubstr("step=2/rank-1.safetensors: tensor "), HasSubstr("damaged")));
  fs::rename(out_ / "step=2", folder_.path() / "aside");
  EXPECT_EQ(train(resume)["first_step"], 1);
}

TEST_F(TrainingRun, RefusesWhatWouldSpoilARun) {
  train({"--steps", "1", "--out", out_});
  EXPECT_THAT(refusal({"--out", out_}), HasSubstr("add --resume"));
  EXPECT_THAT(refusal({"--out", out_, "--resume", "--seed", "1"}), HasSubstr("other samples"));
  EXPECT_THAT(refusal({"--out", out_, "--resume", "--name", "{val_loss}"}), HasSubstr("val_loss"));
  EXPECT_THAT(refusal({"--out", out_, "--resume", "--keep", "1"}), HasSubstr("--keep-last"));
  EXPECT_THAT(refusal({"--resume-from", out_}), HasSubstr("such as " + (out_ / "step=1").string()));
  EXPECT_THAT(refusal({"--resume"}), HasSubstr("--out"));
  EXPECT_THAT(checkpoints(), ElementsAre("step=1"));
  EXPECT_THAT(
      run_lockstep(words({"--out", out_, "--resume", "--steps", "2", "--set", "gradient_clipping=0.125"}))
          .err,
      HasSubstr("changed since the checkpoint: gradient_clipping"));
}

TEST_F(TrainingRun, ItsExportGoesOnWithTheSameLoss) {
  const Json::Value whole = train({"--steps", "3"});
  train({"--steps", "2", "--out", out_});
  const fs::path model = folder_.path() / "model";
  ASSERT_EQ(run_lockstep({"ckpt", "export", out_, model}).exit_code, 0);
  EXPECT_EQ(run_lockstep({"ckpt", "export", out_, model}).exit_code, 2);
  // With a rate of 0, the third step has the exported weights and the third batch.
  const Outcome frozen =
      run_lockstep({"train", "--model", model, "--config", fixture("demo/zero2-muon.json"), "--seq-len", "8",
                    "--json", "--steps", "3", "--set", "optimizer={type: 'SGD', params: {lr: 0}}"});
  EXPECT_EQ(frozen.json()["losses"][2], whole["losses"][2]) << frozen.err;
}

}  // namespace
}  // namespace lockstep::testing
