// The named edge cases, and whether a run reached them. They are read from what the engine laid out and
// recorded, not from what the generator aimed at.
#pragma once

#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "common/case.h"
#include "engine/job.h"
#include "oracles/report.h"

namespace lockstep::properties::fuzz {

// What the edges need of one step's record.
struct StepFacts {
  StepFacts(const engine::Setup& setup, const MemorySnapshot& record);

  double fewest_labels = std::numeric_limits<double>::infinity();  // In a micro-batch.
  double most_labels = 0;
  bool closes_window = false;             // Of ZenFlow.
  bool overflows_in_some_shards = false;  // Of the reduced gradient, and not in all.
};

struct Observation {
  const engine::Setup& setup;
  const std::vector<engine::StepResult>& steps;
  const std::vector<StepFacts>& facts;
  const oracles::Report& report;
  const std::optional<Restart>& restart;  // If it reshards, `facts` end there.
};

struct Edge {
  std::string_view name;
  bool (*reached)(const Observation&);
};

std::span<const Edge> edges();

}  // namespace lockstep::properties::fuzz
