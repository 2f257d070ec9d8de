// `lockstep ckpt`, as a user runs it. Each prune has one checkpoint that does go.
#include <fmt/core.h>

#include "common/checkpoint/listing.h"
#include "common/refusal.h"
#include "support/files.h"
#include "support/process.h"
#include "support/saves.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

class Prune : public ::testing::Test {
 protected:
  void make(std::initializer_list<std::string> files) const {
    for (const std::string& file : files) temp_.write("run/" + file, "x");
  }

  Outcome prune(const std::string& options) const {
    std::vector<std::string> arguments = {"ckpt", "prune", folder_, "--json"};
    std::istringstream words(options);
    for (std::string word; words >> word;) arguments.push_back(word);
    return run_lockstep(arguments);
  }

  Names files() const {
    Names all;
    for (const auto& entry : fs::recursive_directory_iterator(temp_.path())) {
      if (entry.is_symlink() || !entry.is_directory()) all.insert(entry.path().lexically_relative(folder_));
    }
    return all;
  }

  // The files that went. A run without --delete must announce the same checkpoints, and touch nothing.
  Names removed(const std::string& options = kBestLoss) const {
    Names before = files();
    const Outcome dry = prune(options);
    EXPECT_EQ(files(), before);
    const Outcome real = prune(options + " --delete");
    EXPECT_EQ(real.exit_code, 0) << real.err;
    EXPECT_EQ(real.json()["remove"], dry.json()["remove"]);
    for (const std::string& file : files()) EXPECT_EQ(before.erase(file), 1) << file;
    return before;
  }

  void expect_refusal(const std::string& options, const std::string& message) const {
    const Names before = files();
    const Outcome outcome = prune(options + " --delete");
    EXPECT_EQ(outcome.exit_code, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
    EXPECT_EQ(files(), before);
  }

  void save_transformers(int step, double eval_loss, const std::string& best, double first_loss = 9) const {
    temp_.write(
        fmt::format("run/checkpoint-{}/trainer_state.json", step),
        fmt::format(R"({{"global_step": {0}, "epoch": 0.5, "best_model_checkpoint": "C:\\elsewhere\\{2}",
                                 "log_history": [{{"step": 1, "loss": {3}, "grad_norm": NaN}},
                                                 {{"step": 5, "eval_loss": 0}}, {{"step": {0}, "eval_loss": {1}}}]}})",
                    step, eval_loss, best, first_loss));
  }

  static constexpr const char* kBestLoss = "--monitor loss --mode min --keep 1";
  static constexpr const char* kHighestStep = "--monitor step --mode max --keep 1";
  TempDir temp_;
  const fs::path folder_ = temp_.path() / "run";
};

TEST_F(Prune, KeepsTheBestAndItsTiesEvenForZero) {
  make({"loss=0.10-epoch=1.ckpt", "loss=1e-1-epoch=2.ckpt", "loss=0.2-epoch=3.ckpt", "loss=nan-epoch=0.ckpt",
        "last.ckpt"});
  EXPECT_EQ(removed("--monitor loss --mode min --keep -1"), Names());
  EXPECT_EQ(removed("--monitor loss --mode max --keep 3"), Names{"loss=nan-epoch=0.ckpt"});
  EXPECT_EQ(removed("--monitor loss --mode min --keep 0"), Names{"loss=0.2-epoch=3.ckpt"});
}

TEST_F(Prune, AllNaNIsOneTie) {
  make({"loss=nan-epoch=0.ckpt", "loss=nan-epoch=1.ckpt", "last.ckpt"});
  EXPECT_EQ(removed(), Names());
}

TEST_F(Prune, TheLastLiesOutsideKAndAVersionIsItsOwnCheckpoint) {
  make({"loss=0.1-last.ckpt", "loss=0.1-last-v1.ckpt", "loss=0.2.ckpt", "loss=0.3.ckpt", "loss=0.3-v1.ckpt",
        "loss=0.3-v1-EMA.ckpt", "loss=0.3-EMA.ckpt", "loss=0.9-end.ckpt"});
  fs::last_write_time(folder_ / "loss=0.3.ckpt", fs::last_write_time(folder_) - std::chrono::hours(1));
  EXPECT_EQ(removed("--monitor loss --mode min --keep 2"),
            (Names{"loss=0.3-v1.ckpt", "loss=0.3-v1-EMA.ckpt"}));
}

TEST_F(Prune, TheNewestStaysOnlyIfItsTrainerResumesFromIt) {
  make({"step=8-loss=1.ckpt", "step=9-loss=2.ckpt", "step=9-loss=1-last.ckpt", "step=10-loss=3.ckpt"});
  EXPECT_EQ(removed(), (Names{"step=9-loss=2.ckpt", "step=10-loss=3.ckpt"}));
  fs::remove_all(folder_);
  make({"checkpoint-8/a", "checkpoint-9/a", "checkpoint-10/a"});
  EXPECT_EQ(removed("--monitor step --mode min --keep 1"), Names{"checkpoint-9/a"});
}

TEST_F(Prune, StepsMayStartAnewInEachEpoch) {
  make({"epoch_1_step_50_loss_1.0.pt", "epoch_1_step_90_loss_2.0.pt", "epoch_2_step_50_loss_2.0.pt"});
  EXPECT_EQ(removed("--monitor loss --mode min --keep 2"), Names{"epoch_2_step_50_loss_2.0.pt"});
}

TEST_F(Prune, UnfinishedOnesStayAndHoldNoPlace) {
  make({"loss=1/a", "loss=1-unfinished", "loss=3.ckpt", "loss=4.ckpt", "loss=5.ckpt", "loss=5-EMA.ckpt",
        "last.ckpt"});
  temp_.write("run/loss=5-unfinished", "");
  temp_.write("run/loss=2.ckpt", "");
  EXPECT_EQ(removed(), Names{"loss=4.ckpt"});
}

TEST_F(Prune, FinishesItsOwnRemovalButSparesANewSaveOfThatName) {
  make({"loss=1.ckpt", "loss=2.ckpt", "loss=3.ckpt", "last.ckpt"});
  const auto now = fs::last_write_time(folder_);
  for (const int hours : {-1, 1}) {
    const std::string marker = hours < 0 ? "run/loss=1-unfinished" : "run/loss=3-unfinished";
    fs::last_write_time(temp_.write(marker, checkpoint::kRemovalNote), now + std::chrono::hours(hours));
  }
  EXPECT_EQ(removed("--monitor loss --mode min --keep 5"), (Names{"loss=3.ckpt", "loss=3-unfinished"}));
}

TEST_F(Prune, UnrankedOnesAndOtherFilesStay) {
  make({"loss=1.ckpt", "loss=2.ckpt", "last.ckpt", "val_loss=9.ckpt", "loss=8-loss=9.ckpt", "loss=9-EMA.ckpt",
        "loss=2.yaml", "loss=7.pt", "loss=7.safetensors", "loss=2-backup.ckpt", "loss=1_int8.ckpt",
        "loss=9.ckpt.part", "notes/loss=9.ckpt", "loss-0.5.ckpt", "best.nemo"});
  EXPECT_EQ(removed(), Names{"loss=2.ckpt"});
}

TEST_F(Prune, ShardsAndCompanionsGoWithTheirOwner) {
  for (const std::string rank : {"tp_rank_00_pp_rank_000/", "tp_rank_01_pp_rank_000/"}) {
    make({rank + "loss=2.ckpt", rank + "loss=2-EMA.ckpt", rank + "loss=3.ckpt", rank + "loss=3-EMA.ckpt",
          rank + "last.ckpt"});
  }
  make({"tp_rank_00_pp_rank_000/loss=1.ckpt"});  // It lacks a shard.
  EXPECT_EQ(removed(),
            (Names{"tp_rank_00_pp_rank_000/loss=3.ckpt", "tp_rank_00_pp_rank_000/loss=3-EMA.ckpt",
                   "tp_rank_01_pp_rank_000/loss=3.ckpt", "tp_rank_01_pp_rank_000/loss=3-EMA.ckpt"}));
}

TEST_F(Prune, BreaksNoLink) {
  make({"loss=1/a", "loss=2/a", "loss=3/a", "loss=4/a", "loss=5/a", "loss=6/a", "loss=7/a", "loss=7-EMA/a",
        "loss=8/a", "last.ckpt"});
  fs::create_symlink(folder_ / "loss=2/", folder_ / "best");
  fs::create_symlink("../loss=3/a", folder_ / "loss=1/shared");
  fs::create_symlink("run/loss=4", temp_.path() / "deployed");
  fs::create_symlink("../loss=6/a", folder_ / "loss=5/hop");
  fs::create_symlink("loss=5/hop", folder_ / "chain");
  fs::create_symlink("loss=7-EMA", folder_ / "averaged");
  fs::create_symlink("a", folder_ / "loss=8/own");
  fs::create_symlink("loop", folder_ / "loop");
  EXPECT_EQ(removed(), (Names{"loss=8/a", "loss=8/own"}));
}

TEST_F(Prune, TouchesNothingOutside) {
  make({"loss=1/a", "loss=2/a", "last.ckpt", "../outside/loss=9/a"});
  fs::create_symlink("../../outside", folder_ / "loss=2/data");
  fs::create_symlink("../outside/loss=9", folder_ / "loss=0.5");
  fs::create_symlink("../outside/loss=9", folder_ / "loss=9");
  fs::create_symlink("../outside", folder_ / "mp_rank_00");
  fs::create_symlink("../outside", folder_ / ".lockstep-deleting-0");
  EXPECT_EQ(removed(), (Names{".lockstep-deleting-0", "loss=2/a", "loss=2/data"}));
}

TEST_F(Prune, AFolderThatHoldsOtherCheckpointsStays) {
  make({"loss=1/a", "loss=2/weights/a", "loss=3/checkpoints/loss=0.1.ckpt", "loss=4/last.ckpt", "last.ckpt"});
  EXPECT_EQ(removed(), Names{"loss=2/weights/a"});
}

TEST_F(Prune, ASlashInAKeyMakesFolders) {
  make({"epoch=1-val/loss=0.3.ckpt", "epoch=1-val/loss=0.1.ckpt", "epoch=2-val/loss=0.2.ckpt", "last.ckpt"});
  EXPECT_EQ(removed("--monitor val/loss --mode min --keep 1"),
            (Names{"epoch=1-val/loss=0.3.ckpt", "epoch=2-val/loss=0.2.ckpt"}));
  EXPECT_THAT(names_in(folder_), ElementsAre("epoch=1-val", "last.ckpt"));
}

TEST_F(Prune, OfDeepSpeed) {
  make({"global_step9/a.pt", "global_step10/a.pt", "global_step10_universal/a.pt", "global_step20/a.pt",
        "global_step100/a.pt", "zero_to_fp32.py"});
  temp_.write("run/latest", "\xEF\xBB\xBF global_step20\r\n");
  EXPECT_EQ(removed("--monitor global_step --mode max --keep 1"),
            (Names{"global_step9/a.pt", "global_step10/a.pt"}));
}

TEST_F(Prune, OfComposer) {
  make({"ep0-ba1-rank0.pt", "ep0-ba1-rank1.pt", "ep0-ba2-rank0.pt", "ep0-ba2-rank1.pt", "ep0-ba3-rank0.pt"});
  EXPECT_EQ(removed(kHighestStep), (Names{"ep0-ba1-rank0.pt", "ep0-ba1-rank1.pt"}));
}

TEST_F(Prune, OfMegatron) {
  make({"iter_0000100/mp_rank_00/model_optim_rng.pt", "iter_0000200/a", "iter_0001000/a", "release/a"});
  temp_.write("run/latest_checkpointed_iteration.txt", "200\n");
  EXPECT_EQ(removed(kHighestStep), Names{"iter_0000100/mp_rank_00/model_optim_rng.pt"});
}

TEST_F(Prune, OfTransformers) {
  save_transformers(10, 0.4, "checkpoint-10");
  save_transformers(20, 0.1, "checkpoint-10");
  save_transformers(30, 0.3, "checkpoint-30");
  save_transformers(100, 0.9, "checkpoint-30");
  make({"checkpoint-10/global_step9/a.pt", "checkpoint-110/a", "checkpoint-10-backup/a", "tmp-checkpoint-5/a",
        "checkpoint-15/trainer_state.json"});
  EXPECT_EQ(removed("--monitor eval_loss --mode min --keep 1"),
            (Names{"checkpoint-10/global_step9/a.pt", "checkpoint-10/trainer_state.json"}));
  save_transformers(40, 0.5, "checkpoint-40", /*first_loss=*/8);
  expect_refusal("--monitor eval_loss --mode min --keep 1", "mixes runs");
}

TEST_F(Prune, OfLockstep) {
  std::optional<checkpoint::RunFolder> job(folder_);
  for (const int step : {1, 2, 3}) save(*job, step, step == 2 ? 0.50001 : 0.50002);
  expect_refusal(kHighestStep, "another job is writing");
  job.reset();
  fs::copy(folder_ / "step=1", folder_ / "step=0");
  removed("--monitor val_loss --mode min --keep 1");
  EXPECT_THAT(names_in(folder_), ElementsAre("latest", "step=0", "step=2", "step=3"));
  checkpoint::RunFolder other(temp_.path() / "other");
  fs::rename(save(other, 7, 0.1, "b").path, folder_ / "step=7");
  expect_refusal(kHighestStep, "mixes runs");
}

TEST_F(Prune, RefusesMixedRuns) {
  for (const auto& [one, other] : std::vector<std::pair<std::string, std::string>>{
           {"gpt--loss=1-epoch=1", "bert--loss=2-epoch=2"},
           {"run1-loss=1", "run2-loss=2"},
           {"step=5-loss=1", "step=5-loss=2"},
           {"gpt--loss=1-epoch=1", "bert--loss=2-epoch=2-last"},
           {"loss=1-seed=1", "loss=2-seed=2"},
           {"lr=0.1-loss=1", "lr=0.01-loss=2"},
           {"epoch_1_loss_0.1_fold_0", "epoch_1_loss_0.2_fold_1"},
           {"loss=1-resnet18", "loss=2-resnet50"},
           {"2024-01-01-loss=1", "2024-01-02-loss=2"}}) {
    SCOPED_TRACE(one);
    fs::remove_all(folder_);
    make({one + ".ckpt", other + ".ckpt"});
    expect_refusal(kBestLoss, "mixes runs");
  }
  fs::remove_all(folder_);
  make({"a/loss=1.ckpt", "b/checkpoints/loss=2.ckpt"});
  expect_refusal(kBestLoss, "one run at a time");
}

TEST_F(Prune, ATemplatePicksOneRun) {
  make({"a-01--0.50.h5", "a-02-0.25.h5", "a-03-0.75.h5", "b-01-9.00.h5"});
  EXPECT_EQ(removed(kBestLoss + std::string(" --template a-{epoch:02d}-{loss:.2f}")),
            (Names{"a-02-0.25.h5", "a-03-0.75.h5"}));
}

TEST_F(Prune, RefusesBadInput) {
  expect_refusal(kBestLoss, "run: cannot open it");
  make({"loss=1.ckpt"});
  expect_refusal("--mode min --keep 1", "--monitor");
  expect_refusal("--monitor loss --keep 1", "--mode");
  expect_refusal("--monitor loss --mode best --keep 1", "--mode");
  expect_refusal("--monitor loss --mode min --keep -2", "--keep");
  expect_refusal(kBestLoss + std::string(" --template {loss"), "brace");
}

TEST_F(Prune, ListSaysWhatIsThere) {
  make({"step=10-val_loss=0.5.ckpt", "step=10-val_loss=0.5-EMA.ckpt", "step=9.ckpt", "hparams.yaml"});
  const Json::Value listed = run_lockstep({"ckpt", "list", folder_, "--json"}).json()["checkpoints"];
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0]["unranked"], "no single reading of val_loss");
  EXPECT_EQ(listed[1]["value"], 0.5);
  EXPECT_EQ(listed[1]["paths"].size(), 2);
}

TEST(Parse, TakesArgumentsAndAFile) {
  const TempDir temp;
  const Outcome outcome =
      run_lockstep({"ckpt", "parse", "epoch=1-x=-inf-last.ckpt", "--monitor", "x", "--json", "--from",
                    temp.write("names", "\xEF\xBB\xBF\rcheckpoint-5 \r\n\n")});
  EXPECT_EQ(outcome.json(), json(R"({verdict: "pass", checkpoints: [
      {name: "epoch=1-x=-inf-last.ckpt", value: "-inf", step: null, epoch: 1, last: true},
      {name: "checkpoint-5", value: null, step: 5, epoch: null, last: false}]})"));
  EXPECT_THAT(run_lockstep({"ckpt", "parse", "val_loss=1.25e-03"}).out, HasSubstr("0.00125"));
  EXPECT_EQ(run_lockstep({"ckpt", "parse"}).exit_code, 2);
  EXPECT_EQ(run_lockstep({"ckpt"}).exit_code, 2);
}

}  // namespace
}  // namespace lockstep::testing
