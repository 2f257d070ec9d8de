// What the two trainers were asked to do.
#pragma once

#include "oracles/diff/pairing.h"
#include "oracles/diff/result.h"

namespace lockstep::oracles::diff {

// The parameters, the model and every setting that changes the maths, except the rates. Types and the split
// over ranks change only the rounding.
void compare_recipes(const Sides& sides, const Pairing& pairing, Result& result);

// At result.step.
void compare_rates(const Sides& sides, const Pairing& pairing, Result& result);

// For a run that starts where the other ends, so that no rate is due in both.
void compare_schedules(const Sides& sides, int resumed, const Pairing& pairing, Result& result);

}  // namespace lockstep::oracles::diff
