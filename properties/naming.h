// Checks the naming and ranking of checkpoints against the reference, on random runs.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/checkpoint/number.h"
#include "properties/bugs.h"
#include "reference/naming.h"

namespace lockstep::properties {

// The saves of one run.
struct History {
  reference::Naming usual;  // As Lightning's and NeMo's users write it; its names can be read without it.
  reference::Naming wild;   // With any text between its fields, and keys and formats of any kind.
  std::string monitor;      // In `usual`.
  bool maximise = false;
  int top_k = 0;
  std::vector<reference::NamedValues> saves;  // Their steps rise.

  checkpoint::Mode mode() const { return maximise ? checkpoint::Mode::kMax : checkpoint::Mode::kMin; }
  // The save's usual name, and the monitored value as that name has it.
  std::string name(size_t save) const;
  long double score(size_t save) const { return as_written(usual, saves[save]).at(monitor); }
};

// What is wrong, or nothing.
using HistoryProperty = std::function<std::optional<std::string>(const History&)>;

// Draws `count` histories with RapidCheck, and shrinks the first that fails.
std::optional<std::string> falsify(const HistoryProperty& property, uint64_t seed, int count);

// A formatted name parses back, for any template and value.
std::optional<std::string> check_round_trip(const History& history);
// The ranking that a resume rebuilds from names equals the live one. `read` replaces lockstep's parser.
std::optional<std::string> check_rebuilt_ranking(const History& history, MetricReader read = nullptr);

// Both, on a few histories. `bug` may be null.
std::optional<std::string> check_names(uint64_t seed, const Bug* bug);

}  // namespace lockstep::properties
