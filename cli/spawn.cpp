#include "cli/spawn.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>
#include <vector>

#include "cli/stop.h"
#include "common/error.h"
#include "common/json.h"
#include "common/temp_folder.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFolderVariable = "LOCKSTEP_JOB_DIR";
constexpr const char* kStopMarker = "stop";

// A rank that is killed cannot say so, and mpirun says it only among pages of advice. So a shell waits beside
// each rank and notes its status. The shells of ranks that mpirun then ends are ended with them.
constexpr const char* kWatchRank =
    R"(exec 3>&2 2>/dev/null; (exec "$@" 2>&3); status=$?; echo $status > "$LOCKSTEP_JOB_DIR/status-$OMPI_COMM_WORLD_RANK"; exit $status)";

fs::path outcome_file(const fs::path& folder, int rank) {
  return folder / fmt::format("outcome-{}.json", rank);
}

std::vector<std::string> mpirun_command(const fs::path& mpirun, int ranks,
                                        const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {
      mpirun, "--quiet", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none",
      // Shared memory alone: no network is probed, and no remote shell needed.
      "--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "plm", "isolated", "-np",
      std::to_string(ranks), "/bin/sh", "-c", kWatchRank, "rank", fs::read_symlink("/proc/self/exe")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

// Returns the wait status. A `sheltered` command does not get the signals that go to this process's group.
int run_to_end(std::vector<std::string> command, bool sheltered) {
  std::vector<char*> argv(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();
  const pid_t child = fork();
  if (child < 0) throw UnavailableError(fmt::format("cannot start mpirun: {}", std::strerror(errno)));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);    // The ranks must not outlive this process.
    dup2(STDERR_FILENO, STDOUT_FILENO);  // Standard output is for the result alone.
    if (sheltered) setpgid(0, 0);
    execv(argv[0], argv.data());
    _exit(127);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0) LOCKSTEP_CHECK(errno == EINTR);
  return status;
}

std::optional<Outcome> handed_over(const fs::path& folder, int rank) {
  if (!fs::exists(outcome_file(folder, rank))) return std::nullopt;
  const Json::Value json = read_json_file(outcome_file(folder, rank));
  return Outcome{.exit = static_cast<Exit>(json["exit"].asInt()),
                 .text = json["text"].asString(),
                 .json = json["json"],
                 .junit = json["junit"].asString(),
                 .figures = json["figures"]};
}

std::optional<Outcome> death_of(const fs::path& folder, int rank) {
  int status = 0;
  std::ifstream(folder / fmt::format("status-{}", rank)) >> status;
  if (status == 0) return std::nullopt;
  const int signal = status - 128;
  const std::string how = signal > 0 ? fmt::format("died of signal {} ({})", signal, strsignal(signal))
                                     : fmt::format("exited with status {}", status);
  return error_outcome(Exit::kInternal,
                       fmt::format("rank {} {}, so the job was ended{}", rank, how,
                                   signal == SIGKILL ? "; the usual cause is too little memory" : ""));
}

}  // namespace

std::optional<fs::path> find_mpirun() {
  const char* variable = std::getenv("PATH");
  std::istringstream folders(variable == nullptr ? "" : variable);
  for (std::string folder; std::getline(folders, folder, ':');) {
    fs::path candidate = fs::path(folder) / "mpirun";
    if (access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return std::nullopt;
}

std::vector<std::string> own_arguments() {
  std::vector<std::string> arguments;
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string argument; std::getline(command_line, argument, '\0');) arguments.push_back(argument);
  LOCKSTEP_CHECK(!arguments.empty());
  arguments.erase(arguments.begin());
  return arguments;
}

Outcome spawn_ranks(const Case& run, const std::vector<std::string>& arguments, bool relays_stop) {
  const int ranks = run.shape.ranks;
  if (ranks > kMaxSpawnedRanks) {
    throw InputError(
        fmt::format("--ranks {} is more than the {} processes that lockstep starts itself; use --backend "
                    "sim, or start them with mpirun",
                    ranks, kMaxSpawnedRanks));
  }
  const std::optional<fs::path> mpirun = find_mpirun();
  if (!mpirun)
    throw UnavailableError("mpirun is not on PATH; install Open MPI (openmpi-bin), or use --backend sim");
  const TempFolder folder;
  write_text_file(folder.path() / "case.json", to_json_text(to_json(run)));
  setenv(kFolderVariable, folder.path().c_str(), /*overwrite=*/1);
  if (relays_stop) relay_stop_to(folder.path() / kStopMarker);
  const int status = run_to_end(mpirun_command(*mpirun, ranks, arguments), /*sheltered=*/relays_stop);

  for (const auto source : {handed_over, death_of}) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (std::optional<Outcome> outcome = source(folder.path(), rank)) return *outcome;
    }
  }
  throw UnavailableError(
      fmt::format("{} ended with status {} before the ranks had a result; `lockstep doctor` tests it",
                  mpirun->string(), WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status)));
}

std::optional<Spawner> Spawner::find() {
  const char* folder = std::getenv(kFolderVariable);
  return folder == nullptr ? std::nullopt : std::optional(Spawner(folder));
}

Case Spawner::read_case() const {
  return parse_case(read_json_file(folder_ / "case.json"), folder_ / "case.json");
}

bool Spawner::stop_requested() const { return fs::exists(folder_ / kStopMarker); }

void Spawner::hand_over(int rank, const Outcome& outcome) const {
  Json::Value json;
  json["exit"] = static_cast<int>(outcome.exit);
  json["text"] = outcome.text;
  json["json"] = outcome.json;
  json["junit"] = outcome.junit;
  json["figures"] = outcome.figures;
  write_text_file(outcome_file(folder_, rank), to_json_text(json, /*indented=*/false));
}

}  // namespace lockstep::cli
