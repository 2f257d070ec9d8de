// Draws points of a Space, and shrinks them. It keeps RapidCheck's headers from everything else.
#pragma once

#include <cstdint>
#include <functional>

#include "properties/fuzz/space.h"

namespace lockstep::properties::fuzz {

// Case number `index` of `seed`. It depends on nothing else, so threads and ranks need not agree on an order.
Draw generate(const Space& space, uint64_t seed, int64_t index);

// Simplifies a case for as long as it `fails`. In the result, no one feature can be made simpler.
Draw shrink(const Space& space, const Draw& from, const std::function<bool(const Draw&)>& fails);

}  // namespace lockstep::properties::fuzz
