// GoogleTest matchers for a Report. A test that uses them links GTest::gmock.
#pragma once

#include <gmock/gmock.h>

#include <ostream>
#include <string>

#include "oracles/report.h"

namespace lockstep::oracles {

// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest looks for this name.
inline void PrintTo(const Report& report, std::ostream* out) { *out << '\n' << to_text(report); }

// `unchecked` does not pass.
inline auto passes() { return ::testing::Field("verdict", &Report::verdict, Verdict::kPass); }

inline auto fails() { return ::testing::Field("verdict", &Report::verdict, Verdict::kFail); }

// Some finding has this cause.
inline auto fails_with(const std::string& cause) {
  return ::testing::AllOf(
      fails(), ::testing::Field("findings", &Report::findings,
                                ::testing::Contains(::testing::Field("cause", &Finding::cause, cause))));
}

}  // namespace lockstep::oracles
