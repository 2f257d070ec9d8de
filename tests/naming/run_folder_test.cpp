#include <cmath>

#include "common/checkpoint/checksum.h"
#include "common/refusal.h"
#include "support/files.h"
#include "support/saves.h"

namespace lockstep::checkpoint {
namespace {

using namespace lockstep::testing;
namespace fs = std::filesystem;

const Retention kBestAndLast = {"val_loss", Mode::kMin, 1, 1};

class Folder : public ::testing::Test {
 protected:
  TempDir temp_;
  const fs::path out_ = temp_.path() / "runs/out";
  std::optional<RunFolder> folder_{out_};

  void reopen() { folder_.emplace(out_); }
};

TEST_F(Folder, KeepsTheBestAndTheLast) {
  EXPECT_FALSE(folder_->holds_checkpoints());
  int64_t step = 0;
  for (const double loss : {std::nan(""), 2.00002, 2.00001, 2.00001, 3.0, 4.0}) {
    save(*folder_, ++step, loss);
    folder_->retain(kBestAndLast);
  }
  EXPECT_THAT(names_in(out_), ElementsAre("latest", "step=3", "step=6"));
  EXPECT_EQ(read_bytes(out_ / "latest"), "step=6\n");
}

TEST_F(Folder, KeepsEverythingUnlessTold) {
  for (const int step : {1, 2, 3}) save(*folder_, step, step);
  EXPECT_THAT(folder_->retain({}), ElementsAre());
  EXPECT_THAT(folder_->retain({"accuracy", Mode::kMax, 0, 1}), ElementsAre());
  EXPECT_THAT(folder_->retain({.last = 2}), ElementsAre("step=1"));
}

TEST_F(Folder, ResumesFromTheNewestWhateverLatestSays) {
  for (const int step : {9, 10}) save(*folder_, step, 1);
  temp_.write("runs/out/latest", "step=9\n");
  reopen();
  ASSERT_EQ(folder_->candidates().size(), 2);
  EXPECT_EQ(folder_->candidates()[0].step, 10);
  folder_->resume_from(folder_->candidates()[0]);
  EXPECT_EQ(read_bytes(out_ / "latest"), "step=10\n");
}

TEST_F(Folder, NeverOverwrites) {
  save(*folder_, 5, 1);
  EXPECT_EQ(save(*folder_, 5, 1).name(), "step=5-v1");
  EXPECT_EQ(save(*folder_, 5, 1).name(), "step=5-v2");
  EXPECT_EQ(folder_->candidates()[0].name(), "step=5-v2");
}

TEST_F(Folder, SparesWhatAUserCopiedLinkedOrBroke) {
  for (const int step : {1, 2, 3, 4, 5}) save(*folder_, step, 1);
  fs::copy(out_ / "step=1", out_ / "step=1-backup");
  fs::create_symlink("step=2/rank-0", out_ / "favourite");
  temp_.write("runs/out/step=3/checkpoint.json", to_vouched_text(json("{format: 2}")));
  temp_.write("runs/out/.lockstep-notes", "mine");
  folder_->stage(6);
  reopen();
  EXPECT_THAT(folder_->unreadable(), ElementsAre(HasSubstr("step=3/checkpoint.json: format is 2")));
  folder_->resume_from(folder_->candidates()[0]);
  folder_->retain({.last = 1});
  EXPECT_THAT(names_in(out_), ElementsAre(".lockstep-notes", "favourite", "latest", "step=1-backup", "step=2",
                                          "step=3", "step=5"));
}

TEST_F(Folder, ABestThatWasRemovedByHandHoldsNoPlace) {
  for (const int step : {1, 2, 3}) save(*folder_, step, step);
  fs::remove_all(out_ / "step=1");
  EXPECT_THAT(folder_->retain(kBestAndLast), ElementsAre());
}

TEST_F(Folder, RefusesASecondRun) {
  save(*folder_, 1, 1, "a");
  EXPECT_THAT(refusal([&] { save(*folder_, 2, 1, "b"); }), HasSubstr("mix two runs"));
  folder_->abandon(2);
  EXPECT_THAT(names_in(out_), ElementsAre("latest", "step=1"));
}

TEST_F(Folder, NamesALostManifest) {
  fs::remove(save(*folder_, 1, 1).path / kManifestFile);
  reopen();
  EXPECT_THAT(folder_->unreadable(), ElementsAre(HasSubstr("step=1/checkpoint.json: cannot read")));
}

TEST_F(Folder, TrustsNoStepOrScoreOfADamagedManifest) {
  std::string text = read_bytes(save(*folder_, 7, 1).path / kManifestFile);
  text[text.rfind('7')] = '3';
  temp_.write("runs/out/step=7/checkpoint.json", text);
  reopen();
  EXPECT_THAT(folder_->unreadable(), ElementsAre(HasSubstr("step=7/checkpoint.json: damaged")));
}

TEST_F(Folder, FindsItsNewestForAReaderWhateverLatestSays) {
  for (const int step : {8, 9, 10}) save(*folder_, step, 1);
  fs::rename(out_ / "step=10", staging_path(out_, 10));
  EXPECT_EQ(newest_checkpoint(out_), out_ / "step=9");
  EXPECT_EQ(newest_checkpoint(out_ / "step=8"), out_ / "step=8");
  EXPECT_THAT(refusal([&] { newest_checkpoint(temp_.path()); }), HasSubstr("neither a checkpoint"));
}

TEST_F(Folder, LeavesAnotherTrainersLatestAlone) {
  temp_.write("runs/out/global_step5/a.pt", "x");
  temp_.write("runs/out/latest", "global_step5");
  EXPECT_THAT(refusal([&] { reopen(); }), HasSubstr("latest: it is not lockstep's"));
}

TEST_F(Folder, HasOneWriter) {
  const fs::path staging = folder_->stage(1);
  EXPECT_THAT(refusal([&] { RunFolder{out_}; }), HasSubstr("another job is writing"));
  EXPECT_TRUE(fs::exists(staging));
}

}  // namespace
}  // namespace lockstep::checkpoint
