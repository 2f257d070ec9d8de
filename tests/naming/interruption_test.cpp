#include "support/interruption.h"

#include "common/refusal.h"
#include "support/files.h"
#include "support/saves.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

class Interrupted : public ::testing::TestWithParam<Mishap> {
 protected:
  // A full disk that stops nothing but removals is no failure.
  static void expect_clean_end(const Outcome& outcome, const fs::path& folder) {
    if (GetParam() == Mishap::kKill) {
      EXPECT_EQ(outcome.exit_code, kKilled);
    } else if (outcome.exit_code != 0) {
      EXPECT_EQ(outcome.exit_code, 2);
      EXPECT_THAT(outcome.err, AllOf(HasSubstr(folder.string()), HasSubstr("No space left")));
    }
  }
};

TEST_P(Interrupted, ARunFolderKeepsItsBestAndResumes) {
  const TempDir start;
  ASSERT_EQ(run_program({SAVER, start.path(), "1"}).exit_code, 0);
  int64_t newest_so_far = 1;
  int failures = 0;
  for (int operation = 1;; ++operation) {
    SCOPED_TRACE(operation);
    const TempDir temp;
    const fs::path out = fs::canonical(temp.path());
    fs::copy(start.path(), out, fs::copy_options::recursive);
    const std::vector<std::string> command = {SAVER, out, "4"};
    const std::optional<Outcome> outcome = run_interrupted(command, out, GetParam(), operation);
    if (!outcome) break;
    expect_clean_end(*outcome, out);
    failures += outcome->exit_code != 0;

    int64_t newest = 0;
    for (const std::string& name : names_in(out)) {
      if (!name.starts_with("step=")) continue;
      EXPECT_TRUE(is_whole(out / name)) << name;
      newest = std::max(newest, checkpoint::read_saved(out / name).step);
    }
    EXPECT_GE(newest, std::exchange(newest_so_far, newest));
    EXPECT_TRUE(newest < 2 || fs::exists(out / "step=2"));
    EXPECT_TRUE(is_whole(out / checkpoint::read_pointer(out / "latest")));
    ASSERT_EQ(run_interrupted(command, out, GetParam(), 1 << 30), std::nullopt);
    EXPECT_THAT(names_in(out), ElementsAre("latest", "step=2", "step=4"));
    EXPECT_EQ(read_bytes(out / "latest"), "step=4\n");
  }
  EXPECT_EQ(newest_so_far, 4);
  EXPECT_GT(failures, 90);
}

std::set<std::string> tree_of(const fs::path& folder) {
  std::set<std::string> paths;
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    paths.insert(entry.path().lexically_relative(folder));
  return paths;
}

TEST_P(Interrupted, PruneLeavesEachCheckpointWholeGoneOrMarked) {
  // By checkpoint: one that stays, a folder, one with a companion, and one in rank folders.
  const std::map<std::string, std::vector<std::string>> files = {
      {"loss=1", {"loss=1/a", "loss=1/b"}},
      {"last", {"last.ckpt"}},
      {"loss=2", {"loss=2/a", "loss=2/weights/b"}},
      {"loss=3", {"loss=3/a", "loss=3-EMA/a"}},
      {"loss=4", {"mp_rank_00/loss=4.ckpt", "mp_rank_01/loss=4.ckpt"}}};
  const std::set<std::string> pruned = {"last.ckpt", "loss=1",     "loss=1/a",
                                        "loss=1/b",  "mp_rank_00", "mp_rank_01"};
  int marked = 0;
  for (int operation = 1;; ++operation) {
    SCOPED_TRACE(operation);
    const TempDir temp;
    const fs::path folder = fs::canonical(temp.path());
    for (const auto& entry : files) {
      for (const std::string& file : entry.second) temp.write(file, "x");
    }
    const std::vector<std::string> command = {lockstep_binary(), "ckpt", "prune",   folder,
                                              "--monitor",       "loss", "--mode",  "min",
                                              "--keep",          "1",    "--delete"};
    const std::optional<Outcome> outcome = run_interrupted(command, folder, GetParam(), operation);
    if (!outcome) break;
    expect_clean_end(*outcome, folder);
    for (const auto& [name, own] : files) {
      const auto left =
          std::count_if(own.begin(), own.end(), [&](const auto& file) { return fs::exists(folder / file); });
      if (left == std::ssize(own) || (left == 0 && !fs::exists(folder / name))) continue;
      EXPECT_TRUE(fs::exists(folder / (name + "-unfinished"))) << name;
      ++marked;
    }
    ASSERT_EQ(run_interrupted(command, folder, GetParam(), 1 << 30), std::nullopt);
    EXPECT_EQ(tree_of(folder), pruned);
  }
  EXPECT_GT(marked, 0);
}

INSTANTIATE_TEST_SUITE_P(, Interrupted, ::testing::Values(Mishap::kKill, Mishap::kFullDisk),
                         [](const auto& test) { return test.param == Mishap::kKill ? "Kill" : "FullDisk"; });

}  // namespace
}  // namespace lockstep::testing
