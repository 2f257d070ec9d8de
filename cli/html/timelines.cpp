#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "cli/html/charts.h"
#include "oracles/report.h"

namespace lockstep::cli::html {
namespace {

constexpr size_t kMostLanes = 8;

// Neighbouring ranks with the same timeline.
struct Ranks {
  std::string name() const {
    return first == last ? fmt::format("rank {}", first) : fmt::format("ranks {} to {}", first, last);
  }
  const Json::Value& operations() const { return (*timeline)["operations"]; }
  bool has_culprit() const {
    return std::any_of(operations().begin(), operations().end(),
                       [](const Json::Value& op) { return op["culprit"].asBool(); });
  }

  int first;
  int last;
  const Json::Value* timeline;
};

std::vector<Ranks> fold(const Json::Value& timelines) {
  std::vector<Ranks> folded;
  for (const Json::Value& timeline : timelines) {
    const int rank = timeline["rank"].asInt();
    if (!folded.empty() && folded.back().operations() == timeline["operations"] &&
        (*folded.back().timeline)["position"] == timeline["position"]) {
      folded.back().last = rank;
    } else {
      folded.push_back({rank, rank, &timeline});
    }
  }
  return folded;
}

Node lanes(Node parent, const std::vector<std::string>& names) {
  const Node grid = parent.add("div", "scroll").add("div", "lanes");
  grid.set("style", fmt::format("grid-template-columns:repeat({},minmax(130px,1fr))", names.size()));
  for (const std::string& name : names) grid.add("h3", "", name);
  return grid;
}

Node cell(Node grid, std::string_view style, int64_t row, int64_t lane) {
  return grid.add("div", style).set("style", fmt::format("grid-area:{}/{}", row + 2, lane + 1));
}

void add_operation(Node grid, const Json::Value& operation, int64_t row, int64_t lane) {
  const char* style = operation.isMember("number") ? "op" : "op wait";
  if (operation["pending"].asBool()) style = "op pending";
  if (operation["culprit"].asBool()) style = "op culprit";
  const Node box = cell(grid, style, row, lane);
  if (operation.isMember("number")) box.add("span", "dim", operation["number"].asString());
  box.text(operation["name"].asString());
  if (operation.isMember("detail")) box.add("small", "", operation["detail"].asString());
}

void draw_streams(Node parent, const Json::Value& operations) {
  std::vector<std::string> streams;
  for (const Json::Value& operation : operations) {
    const std::string name = operation["stream"].asString() + " stream";
    if (std::find(streams.begin(), streams.end(), name) == streams.end()) streams.push_back(name);
  }
  const Node grid = lanes(parent, streams);
  int64_t row = 0;
  for (const Json::Value& operation : operations) {
    if (const int64_t omitted = operation["omitted"].asInt64(); omitted > 0)
      grid.add("div", "gap", fmt::format("⋯ {} more ⋯", omitted))
          .set("style", fmt::format("grid-row:{}", row++ + 2));
    const auto lane = std::find(streams.begin(), streams.end(), operation["stream"].asString() + " stream");
    add_operation(grid, operation, row++, lane - streams.begin());
  }
}

void draw_collectives(Node parent, const std::vector<Ranks>& ranks) {
  std::vector<std::string> names;
  std::set<int64_t> numbers;
  for (const Ranks& some : ranks) {
    names.push_back(some.name());
    for (const Json::Value& operation : some.operations()) numbers.insert(operation["number"].asInt64());
  }
  const Node grid = lanes(parent, names);
  for (int64_t lane = 0; lane < std::ssize(ranks); ++lane) {
    int64_t row = -1;
    for (const Json::Value& operation : ranks[lane].operations()) {
      row = std::distance(numbers.begin(), numbers.find(operation["number"].asInt64()));
      Json::Value shown = operation;
      if (operation["culprit"].asBool()) shown["detail"] = (*ranks[lane].timeline)["position"];
      add_operation(grid, shown, row, lane);
    }
    if (ranks[lane].has_culprit()) continue;
    const Json::Value& timeline = *ranks[lane].timeline;
    cell(grid, timeline["culprit"].asBool() ? "op culprit" : "op wait", row + 1, lane)
        .text(timeline["position"].asString());
  }
}

}  // namespace

void draw_timelines(Node parent, const Json::Value& timelines) {
  if (timelines.empty()) return;
  std::vector<Ranks> ranks = fold(timelines);
  const bool stuck = timelines[0].isMember("position");
  const auto omitted = std::ssize(ranks) - static_cast<int64_t>(kMostLanes);
  if (!stuck || omitted > 0)
    std::stable_partition(ranks.begin(), ranks.end(),
                          [](const Ranks& r) { return (*r.timeline)["culprit"].asBool(); });
  if (omitted > 0) ranks.resize(kMostLanes);
  const Node card =
      stuck ? section(parent, "Each rank's collectives",
                      "Time runs down. The marked ones cannot meet, and the dashed ones wait behind them.")
            : section(parent, "Each rank's streams",
                      "Launches in the host's order, from the top. No wait orders the two marked ones, so "
                      "either may run first.");
  if (stuck) draw_collectives(card, ranks);
  for (size_t i = 0; !stuck && i < ranks.size(); ++i)
    draw_streams(disclosure(card, ranks[i].name(), ranks[i].has_culprit()), ranks[i].operations());
  if (omitted > 0)
    card.add("p", "dim", fmt::format("The page leaves out {}.", oracles::counted(omitted, "more timeline")));
}

}  // namespace lockstep::cli::html
