#include "properties/subjects/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <cstring>

#include "common/error.h"

namespace lockstep::properties::subjects {
namespace {

constexpr size_t kLongestLine = 1 << 20;
constexpr int kLifeline = 3;
constexpr int kKeeperPollMilliseconds = 20;

int shell_status(int status) { return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status); }

// The next two run in the child of a process that may have threads, so they must not allocate.
void kill_descendants(pid_t command) {
  kill(-command, SIGKILL);
  std::array<char, 4096> list{};
  do {  // Each death hands that process's children to the keeper.
    const int file = open("/proc/thread-self/children", O_RDONLY);
    if (file < 0) return;
    const char* end = list.data() + std::max<ssize_t>(read(file, list.data(), list.size()), 0);
    close(file);
    for (const char* next = list.data(); next < end; ++next) {
      pid_t child = 0;
      next = std::from_chars(next, end, child).ptr;
      if (child > 0 && next < end) kill(child, SIGKILL);
    }
  } while (wait(nullptr) > 0);
}

[[noreturn]] void keep(const char* command, int channel, int log, int lifeline) {
  setpgid(0, 0);  // Ctrl-C is for lockstep, which may still want to shrink.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  dup2(channel, STDIN_FILENO);
  dup2(channel, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  dup2(lifeline, kLifeline);
  closefrom(kLifeline + 1);
  const pid_t child = _Fork();
  if (child == 0) {
    setpgid(0, 0);
    close(kLifeline);
    execl("/bin/sh", "sh", "-c", command, nullptr);
  }
  if (child <= 0) _exit(127);
  // A signal that is sent to lockstep by name reaches the keeper too, which must outlive it.
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) std::signal(number, SIG_IGN);
  int status = SIGKILL;
  pollfd owner{kLifeline, POLLIN, 0};
  for (bool cut = false; waitpid(child, &status, WNOHANG) == 0 && !cut;)
    cut = poll(&owner, 1, kKeeperPollMilliseconds) > 0;
  kill_descendants(child);
  _exit(shell_status(status));
}

void require(bool succeeded) {
  if (!succeeded) throw UnavailableError(fmt::format("cannot start the subject: {}", std::strerror(errno)));
}

}  // namespace

Process::Process(const std::string& command, const std::filesystem::path& log) {
  std::array<int, 2> channel{};
  std::array<int, 2> lifeline{};
  // Unlike a pipe, a socket can be written to without the risk of SIGPIPE.
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel.data()) == 0);
  require(pipe2(lifeline.data(), O_CLOEXEC) == 0);
  const int log_file = open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  require(log_file >= 0);
  keeper_ = fork();
  require(keeper_ >= 0);
  if (keeper_ == 0) keep(command.c_str(), channel[1], log_file, lifeline[0]);
  for (const int file : {channel[1], log_file, lifeline[0]}) close(file);
  channel_ = channel[0];
  lifeline_ = lifeline[1];
}

Process::~Process() { stop({}); }

void Process::write_line(std::string_view line) const {
  const std::string text = std::string(line) + "\n";
  send(channel_, text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

std::optional<std::string> Process::read_line(Deadline deadline) {
  while (!ended_) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now()).count();
    if (left <= 0) break;
    if (const size_t end = unread_.find('\n'); end != std::string::npos) {
      std::string line = unread_.substr(0, end);
      unread_.erase(0, end + 1);
      return line;
    }
    if (unread_.size() > kLongestLine) unread_.erase(0, kLongestLine / 2);
    pollfd output{channel_, POLLIN, 0};
    if (poll(&output, 1, static_cast<int>(std::min<int64_t>(left, 1000))) <= 0) continue;
    std::array<char, 4096> bytes{};
    const ssize_t count = read(channel_, bytes.data(), bytes.size());
    if (count > 0) unread_.append(bytes.data(), count);
    ended_ = count == 0 || (count < 0 && errno != EINTR);
  }
  return std::nullopt;
}

Process::Ending Process::stop(std::chrono::milliseconds grace) {
  if (keeper_ < 0) return {};
  shutdown(channel_, SHUT_WR);
  for (const Deadline deadline = std::chrono::steady_clock::now() + grace; read_line(deadline);) {
  }
  close(lifeline_);
  int status = 0;
  rusage usage{};
  while (wait4(keeper_, &status, 0, &usage) < 0 && errno == EINTR) {
  }
  close(channel_);
  keeper_ = -1;
  ended_ = true;
  const auto seconds = [](timeval t) {
    return static_cast<double>(t.tv_sec) + 1e-6 * static_cast<double>(t.tv_usec);
  };
  return {shell_status(status), seconds(usage.ru_utime) + seconds(usage.ru_stime)};
}

}  // namespace lockstep::properties::subjects
