// Stands for your engine: AdamW in fp32 on one vector, with gradients from two ranks.
#pragma once

#include <vector>

#include "common/record.h"

struct Recording {
  lockstep::RunHeader header;  // What was asked for.
  std::vector<lockstep::MemorySnapshot>
      steps;  // What was done: one before each update, and one after the last.
};

// With `sums_ranks` it has a bug that Adam all but hides: the ranks' gradients are not averaged.
Recording train(bool sums_ranks);
