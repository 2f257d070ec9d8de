// Compares recorded losses and gradients with the reference, under bounds from noisy replays.
#pragma once

#include <functional>
#include <string_view>

#include "oracles/model_inputs.h"
#include "oracles/model_oracle.h"

namespace lockstep::oracles {

// The precision that a trainer is held to.
struct ModelPrecision {
  Types types;
  DType frequency_type = DType::kF64;  // The reference itself rounds the rotary frequencies to this type.
  bool narrow_balancing = false;       // As in PassNoise.
  bool single_replay = false;          // The errors are the same, and only the bounds are rough.
};

// Fills in the loss, `overflow_possible`, and the comparisons of losses and of the model's own parameters.
ModelResult compare_with_reference(const RunHeader& header, const Snapshot& snapshot,
                                   const ModelInputs& inputs, const ModelPrecision& precision, int threads,
                                   const std::function<void(std::string_view)>& progress);

}  // namespace lockstep::oracles
