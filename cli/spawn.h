// Starts a command as several ranks on this machine, through mpirun, and learns how they ended.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "common/case.h"

namespace lockstep::cli {

inline constexpr int kMaxSpawnedRanks = 256;

// Returns the job's one outcome: rank 0's, or that of the rank that failed. The ranks run lockstep with
// `arguments`, but take what to run from `run`. With `relays_stop`, they learn of this process's
// stop_requested().
Outcome spawn_ranks(const Case& run, const std::vector<std::string>& arguments, bool relays_stop = false);

// This process's own, without the program's name.
std::vector<std::string> own_arguments();

// The other side, in a rank that spawn_ranks started.
class Spawner {
 public:
  // Empty in any other process.
  static std::optional<Spawner> find();

  // Ranks take the case from here, since the user's files may have been pipes.
  Case read_case() const;
  bool stop_requested() const;
  void hand_over(int rank, const Outcome& outcome) const;

 private:
  explicit Spawner(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::filesystem::path folder_;
};

// mpirun's path, if it is on PATH.
std::optional<std::filesystem::path> find_mpirun();

}  // namespace lockstep::cli
