// The known ways in which a trainer misreads its batches.
#pragma once

#include <vector>

#include "oracles/model_inputs.h"
#include "oracles/update/formula.h"

namespace lockstep::oracles {

struct Misreading {
  std::vector<update::Departure> departures;
  ModelInputs inputs;  // As such a trainer takes them.
};

// Those that could make a difference to these inputs, the simplest first.
std::vector<Misreading> misreadings(const ModelInputs& inputs);

}  // namespace lockstep::oracles
