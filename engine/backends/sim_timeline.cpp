#include "engine/backends/sim_timeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace lockstep::engine {
namespace {

constexpr int64_t kMostEntries = 1 << 14;
constexpr int64_t kNeighbours = 3;

}  // namespace

void Timeline::add(const Entry& entry) {
  if (std::ssize(entries_) == kMostEntries)
    entries_.erase(entries_.begin(), entries_.begin() + kMostEntries / 2);
  entries_.push_back(entry);
}

void Timeline::launch(Stream stream, const Collective& collective) {
  Entry entry = {.name = operation_name(collective),
                 .number = ++launched_[stream],
                 .stream = stream,
                 .collective = ++launched_collectives_};
  std::visit(
      [&](const auto& operation) {
        if constexpr (requires { operation.data; }) {
          entry.dtype = operation.data.dtype;
          entry.count = operation.data.count;
        }
      },
      collective);
  add(entry);
}

Json::Value Timeline::to_json(const Entry& entry) {
  Json::Value json;
  json["stream"] = kStreamNames.at(entry.stream);
  if (entry.name == nullptr) {
    json["name"] = fmt::format("waits for {} {}", kStreamNames.at(entry.awaited), entry.number);
    return json;
  }
  json["name"] = entry.name;
  json["number"] = entry.number;
  if (entry.count >= 0) json["detail"] = fmt::format("{} {}", entry.count, name_of(entry.dtype));
  return json;
}

Json::Value Timeline::around(const std::array<Culprit, 2>& race) const {
  const auto is = [](const Entry& entry, const Culprit& culprit) {
    return entry.name != nullptr && entry.stream == culprit.stream && entry.number == culprit.number;
  };
  const auto as_culprit = [](Json::Value json, const Culprit& culprit) {
    json["culprit"] = true;
    json["detail"] = culprit.deed;
    return json;
  };
  Json::Value list = Json::arrayValue;
  std::set<int64_t> shown;
  for (const Culprit& culprit : race) {
    const auto found =
        std::find_if(entries_.begin(), entries_.end(), [&](const Entry& e) { return is(e, culprit); });
    if (found == entries_.end()) {  // It is too long ago.
      list.append(as_culprit(to_json({culprit.name, culprit.number, culprit.stream}), culprit));
      continue;
    }
    const int64_t at = found - entries_.begin();
    for (int64_t i = std::max<int64_t>(0, at - kNeighbours);
         i <= at + kNeighbours && i < std::ssize(entries_); ++i)
      shown.insert(i);
  }
  const auto wait = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
    return entry.name == nullptr && entry.stream == race[1].stream && entry.awaited == race[0].stream;
  });
  if (wait != entries_.rend()) shown.insert(entries_.rend() - wait - 1);
  std::optional<int64_t> previous;
  for (const int64_t i : shown) {
    Json::Value json = to_json(entries_[i]);
    for (const Culprit& culprit : race) {
      if (is(entries_[i], culprit)) json = as_culprit(std::move(json), culprit);
    }
    json["omitted"] = previous ? i - *previous - 1 : 0;
    list.append(std::move(json));
    previous = i;
  }
  return list;
}

Json::Value Timeline::latest() const {
  Json::Value list = Json::arrayValue;
  for (int64_t i = std::max<int64_t>(0, std::ssize(entries_) - 3 * kNeighbours); i < std::ssize(entries_);
       ++i)
    list.append(to_json(entries_[i]));
  return list;
}

Json::Value Timeline::collectives(bool is_culprit) const {
  Json::Value list = Json::arrayValue;
  for (const Entry& entry : entries_) {
    const int64_t ahead = entry.collective - (finished_collectives_ + 1);
    if (entry.collective == 0 || ahead < -kNeighbours || ahead > kNeighbours) continue;
    Json::Value& json = list.append(to_json(entry));
    json["number"] = entry.collective;
    json["pending"] = ahead >= 0;
    json["culprit"] = ahead == 0 && is_culprit;
  }
  return list;
}

}  // namespace lockstep::engine
