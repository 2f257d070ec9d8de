#include "cli/stop.h"

#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <string>

#include "common/error.h"

namespace lockstep::cli {
namespace {

std::atomic<bool> requested = false;
std::atomic<const char*> relay = nullptr;

void request_stop(int /*signal*/) {
  const int error = errno;
  requested = true;
  if (const char* marker = relay) mkdir(marker, S_IRWXU);
  errno = error;
}

}  // namespace

// Schedulers often send SIGTERM twice, so only a second Ctrl-C ends the process.
void catch_stop_signals() {
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the `tee` that takes the output.
  for (const int signal : {SIGTERM, SIGUSR1, SIGHUP, SIGINT}) {
    struct sigaction action {};
    LOCKSTEP_CHECK(sigaction(signal, nullptr, &action) == 0);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    action.sa_handler = request_stop;
    action.sa_flags = SA_RESTART | (signal == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    LOCKSTEP_CHECK(sigaction(signal, &action, nullptr) == 0);
  }
}

void relay_stop_to(const std::filesystem::path& marker) {
  static const std::string path = marker;
  relay = path.c_str();
  if (requested) request_stop(0);
}

bool stop_requested() { return requested; }

}  // namespace lockstep::cli
