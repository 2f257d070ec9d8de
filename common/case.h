// One run, fully stated: what it takes to repeat it bit for bit.
#pragma once

#include <json/value.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/config/config.h"
#include "common/model_config.h"

namespace lockstep {

inline constexpr int kCaseFormat = 1;
inline constexpr int64_t kMaxSteps = 1'000'000;
inline constexpr int64_t kMaxSamples = int64_t{1} << 40;

enum class Backend { kSim, kCpu, kCuda };
inline constexpr std::array<std::string_view, 3> kBackendNames = {"sim", "cpu", "cuda"};

// A run is saved, ended and resumed in mid-course.
struct Restart {
  int64_t step = 1;  // Updates attempted before the save.
  std::optional<int> ranks;
  std::vector<std::string> overrides;  // As for --set.

  bool reshards() const { return ranks || !overrides.empty(); }
};

struct Case {
  ModelFiles model;
  ConfigFile config;
  RunShape shape;
  Backend backend = Backend::kSim;
  std::filesystem::path data;  // Empty for seeded random tokens.
  int64_t sample_length = 0;   // 0 leaves it to the data.
  bool forward_only = false;
  // How many a forward-only run takes. By default, `shape.steps` whole batches.
  std::optional<int64_t> samples;
  uint64_t seed = 0;                 // Of random weights, tokens and masks, and of `sim`'s schedule.
  std::filesystem::path checkpoint;  // The run goes on from this one, up to `shape.steps` in all.
  std::optional<Restart> restart;
};

// Paths are written in full.
Json::Value to_json(const Case& run);

// Relative paths count from the folder of `file`, which messages also name.
Case parse_case(const Json::Value& json, const std::filesystem::path& file);

}  // namespace lockstep
