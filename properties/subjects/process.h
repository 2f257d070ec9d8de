// A shell command that is spoken to line by line, and of which nothing outlives its owner.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::properties::subjects {

// The command runs under a keeper process, which adopts every descendant that loses its parent. When the
// command ends, or this object goes, or this process dies in any way, the keeper kills them all.
class Process {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  // Its standard error is appended to `log`.
  Process(const std::string& command, const std::filesystem::path& log);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  // Has no effect if the command has ended.
  void write_line(std::string_view line) const;
  // Nothing at the deadline, or once ended() holds.
  std::optional<std::string> read_line(Deadline deadline);
  bool ended() const { return ended_; }

  struct Ending {
    int status = 0;          // As a shell gives it: 128 plus the signal, for a death by one.
    double cpu_seconds = 0;  // Of all its processes.
  };
  // Closes its input, and kills what is left of it after `grace`.
  Ending stop(std::chrono::milliseconds grace);

 private:
  pid_t keeper_ = -1;
  int channel_ = -1;   // Its standard input and output.
  int lifeline_ = -1;  // Closing it tells the keeper to kill.
  bool ended_ = false;
  std::string unread_;
};

}  // namespace lockstep::properties::subjects
