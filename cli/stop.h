// Requests to save and stop: SIGTERM, SIGUSR1, which mpirun passes on, SIGHUP, and the first Ctrl-C.
#pragma once

#include <filesystem>

namespace lockstep::cli {

void catch_stop_signals();

// From now on a request also makes this folder, for other processes to see.
void relay_stop_to(const std::filesystem::path& marker);

bool stop_requested();

}  // namespace lockstep::cli
