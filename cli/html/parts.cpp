#include "cli/html/parts.h"

#include <fmt/core.h>

namespace lockstep::cli::html {
namespace {

constexpr Json::ArrayIndex kMostShards = 4;

}  // namespace

void add_tile(Node tiles, std::string_view label, std::string_view value, std::string_view tone) {
  const Node tile = tiles.add("div", fmt::format("tile {}", tone));
  tile.add("b", "", value);
  tile.text(label);
}

void add_check(Node checks, std::string_view name, std::string_view tone, std::string_view remark) {
  const Node check = checks.add("div", fmt::format("check {}", tone));
  check.add("i", "", tone == "pass" ? "✓" : (tone == "fail" ? "✕" : "?"));
  check.add("span", "", name);
  check.add("span", "dim", remark);
}

void add_finding_details(Node card, const Json::Value& finding) {
  if (finding["error"].isNull()) return;
  const Node place = card.add(
      "p", "dim", fmt::format("Step {}, {}", finding["step"].asInt64(), finding["quantity"].asString()));
  if (!finding["parameter"].isNull()) place.text(" of ").add("code", "", finding["parameter"].asString());
  if (!finding["rank"].isNull()) place.text(", rank " + number(finding["rank"]));
  if (!finding["micro_batch"].isNull()) place.text(", micro-batch " + number(finding["micro_batch"]));
  const Json::Value& shards = finding["shards"];
  const Node owners = place.add("span", "line");
  for (Json::ArrayIndex i = 0; i < std::min(shards.size(), kMostShards); ++i) {
    owners.text(fmt::format("{} [{}, {}) on rank {}", i == 0 ? "Elements" : ",", shards[i]["begin"].asInt64(),
                            shards[i]["end"].asInt64(), shards[i]["rank"].asInt()));
  }
  if (shards.size() > kMostShards) owners.text(fmt::format(", and {} more", shards.size() - kMostShards));
  const Node tiles = card.add("div", "tiles");
  add_tile(tiles, "relative error", number(finding["error"]), "fail");
  add_tile(tiles, "what rounding explains", number(finding["bound"]));
}

void add_notes(Node card, const Json::Value& notes) {
  for (const Json::Value& note : notes) card.add("p", "dim", fmt::format("Note: {}.", note.asString()));
}

}  // namespace lockstep::cli::html
