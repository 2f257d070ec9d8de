#include "support/interruption.h"

#include "support/files.h"

namespace lockstep::testing {

namespace fs = std::filesystem;

std::optional<Outcome> run_interrupted(const std::vector<std::string>& command, const fs::path& folder,
                                       Mishap mishap, int operation) {
  const TempDir scratch;
  const fs::path counter = scratch.write("counter", "");
  std::vector<std::string> wrapped = {
      "env",
      "LD_PRELOAD=" + fs::path(lockstep_binary()).replace_filename("libinterrupter.so").string(),
      "ASAN_OPTIONS=verify_asan_link_order=0",
      "INTERRUPT_FOLDER=" + fs::weakly_canonical(folder).string(),
      "INTERRUPT_COUNTER=" + counter.string(),
      "INTERRUPT_AT=" + std::to_string(operation)};
  if (mishap == Mishap::kKill) wrapped.emplace_back("INTERRUPT_KILLS=1");
  wrapped.insert(wrapped.end(), command.begin(), command.end());
  Outcome outcome = run_program(wrapped);
  if (static_cast<int>(fs::file_size(counter)) >= operation) return outcome;
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  return {};
}

}  // namespace lockstep::testing
