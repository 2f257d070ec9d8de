// Naming, retention and pruning against the reference, on histories that RapidCheck draws and shrinks.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/checkpoint/prune.h"
#include "properties/naming.h"
#include "support/files.h"
#include "support/saves.h"

namespace lockstep::properties {
namespace {

using Problem = std::optional<std::string>;

template <typename Names>
Problem compare(const char* what, const Names& got, const Names& expected) {
  return got == expected ? Problem() : fmt::format("{} is {}, but should be {}", what, got, expected);
}

TEST(NamingModel, AFormattedNameParsesBack) { EXPECT_EQ(falsify(check_round_trip, 1, 3000), Problem()); }

TEST(NamingModel, NamesGiveAResumeTheLiveRanking) {
  EXPECT_EQ(falsify([](const History& history) { return check_rebuilt_ranking(history); }, 2, 3000),
            Problem());
}

// The job is restarted after every other save.
Problem check_run_folder(const History& history) {
  const testing::TempDir out;
  const int last = 1 + static_cast<int>(history.usual.fields.size() % 2);
  const checkpoint::Retention retention = {"val_loss", history.mode(), history.top_k, last};
  std::optional<checkpoint::RunFolder> folder(out.path());
  reference::TopK live(history.maximise, history.top_k);
  const auto name = [](size_t save) { return fmt::format("step={}", save); };
  for (int save = 0; save < std::ssize(history.saves); ++save) {
    const auto score = static_cast<double>(history.saves[save].at(history.monitor));
    live.offer(score);
    testing::save(*folder, save, score);
    if (save % 2 == 1) folder.emplace(out.path()).resume_from(folder->candidates().at(0));
    folder->retain(retention);

    std::vector<std::string> expected;
    for (const size_t best : live.ranking()) expected.push_back(name(best));
    std::vector<std::string> ranking;
    for (const auto& saved : folder->ranking("val_loss", history.mode())) ranking.push_back(saved.name());
    ranking.resize(expected.size());
    if (Problem problem = compare("the ranking", ranking, expected)) return problem;
    std::set<std::string> kept(expected.begin(), expected.end());
    for (int recent = std::max(0, save + 1 - last); recent <= save; ++recent) kept.insert(name(recent));
    kept.insert("latest");
    if (Problem problem = compare("the folder", testing::names_in(out.path()), kept)) return problem;
  }
  return {};
}

TEST(NamingModel, ARunFolderKeepsWhatTheLiveRankingDoes) {
  EXPECT_EQ(falsify(check_run_folder, 3, 20), Problem());
}

Problem check_prune(const History& history) {
  const testing::TempDir folder;
  std::vector<long double> scores;
  for (size_t save = 0; save < history.saves.size(); ++save) {
    if (history.name(save).size() > 240) return {};
    folder.write(history.name(save) + ".ckpt", "x");
    scores.push_back(history.score(save));
  }
  std::set<std::string> expected;
  for (const size_t save : reference::left_by_prune(scores, history.maximise, history.top_k)) {
    expected.insert(history.name(save) + ".ckpt");
  }
  checkpoint::NameReader reader{history.monitor};
  if (scores.size() % 2 == 0) reader.pattern.emplace(template_text(history.usual));
  carry_out(folder.path(), plan_prune(folder.path(), reader, history.mode(), history.top_k));
  return compare("the folder", testing::names_in(folder.path()), expected);
}

TEST(NamingModel, PruneLeavesWhatTheModelDoes) { EXPECT_EQ(falsify(check_prune, 4, 500), Problem()); }

}  // namespace
}  // namespace lockstep::properties
