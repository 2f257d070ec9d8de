// Kills a program, or fills its disk, at the Nth operation that changes a file under one folder: create,
// write, fsync, rename, unlink, mkdir or rmdir. Its child processes share the count.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "support/process.h"

namespace lockstep::testing {

enum class Mishap { kKill, kFullDisk };

inline constexpr int kKilled = 128 + 9;  // The exit code.

// Operations count from 1. Empty if `command` ended before that one; it must then have exited with 0.
std::optional<Outcome> run_interrupted(const std::vector<std::string>& command,
                                       const std::filesystem::path& folder, Mishap mishap, int operation);

}  // namespace lockstep::testing
