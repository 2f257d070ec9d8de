// One of the two runs.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <string>

#include "common/trace.h"
#include "oracles/update/step.h"

namespace lockstep::oracles::diff {

struct Side {
  Side(std::string side_label, const std::filesystem::path& folder)
      : label(std::move(side_label)), path(folder.string()), reader(folder), run(reader.header(), {}) {}

  const RunHeader& header() const { return reader.header(); }

  std::string label;
  std::string path;
  TraceReader reader;
  update::Run run;
  int64_t first = 0;  // The step of this trace at which the comparison starts.
};

using Sides = std::array<Side, 2>;

// The state before one step of a trace, and what was computed from it. The last has only state.
struct OpenStep {
  OpenStep(const Side& side, int64_t index)
      : snapshot(side.reader.open_step(index)), step(side.run, {index, *snapshot, *snapshot}, {}, 1) {}

  std::unique_ptr<Snapshot> snapshot;
  update::Step step;
};

}  // namespace lockstep::oracles::diff
