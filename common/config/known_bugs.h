// DeepSpeed's known correctness bugs, by release, and the configs that meet them.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "common/config/settings.h"

namespace lockstep {

using Release = std::array<int, 3>;

// The newest release that the table covers.
inline constexpr Release kNewestKnownRelease = {0, 20, 4};

// Takes "0.19.2", "v0.19", "0.19.2+abc" and "deepspeed==0.19.2". Throws InputError.
Release parse_release(std::string_view text);
std::string release_name(const Release& release);

enum class Exposure {
  kCertain,      // The config alone gives wrong numbers.
  kConditional,  // The config, or the given model, points at the bug, which needs one more thing.
  kPossible,     // Any config of this kind would meet it with a certain model or data.
};

struct BugMatch {
  std::string_view id;
  Exposure exposure;
  std::string effect;
  std::string condition;  // What else it needs; empty if certain.
  std::string releases;
};

std::vector<BugMatch> match_known_bugs(const Settings& settings, const Surroundings& surroundings,
                                       const Release& release);

}  // namespace lockstep
