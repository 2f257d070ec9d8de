// Which elements of one trace are which of the other, whatever each calls and stacks them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "oracles/diff/side.h"

namespace lockstep::oracles::diff {

inline constexpr int kFrozen = -1;

// A logical tensor, as elements from `offset` on of a recorded one.
struct Place {
  ParameterSpec stored;
  int group = kFrozen;
  Shape shape;
  int64_t offset = 0;
};

// Consecutive elements that both traces hold.
struct Stretch {
  int64_t position;                // In the logical tensor.
  std::array<int64_t, 2> indices;  // In each trace's recorded values.
  int64_t count;
};

struct Pair {
  bool trained() const { return places[0].group != kFrozen && places[1].group != kFrozen; }

  std::string name;
  std::array<Place, 2> places;
  std::vector<Stretch> stretches;  // Empty if the shapes differ.
};

struct Pairing {
  std::vector<Pair> pairs;
  std::array<std::vector<ParameterSpec>, 2> alone;  // Trained parameters that the other trace lacks.
};

Pairing pair_up(const Sides& sides);

// Without the parts that wrappers such as DDP and torch.compile add.
std::string bare_name(std::string_view name);

}  // namespace lockstep::oracles::diff
