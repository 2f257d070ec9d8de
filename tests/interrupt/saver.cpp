// `saver OUT STEP` uses a RunFolder as a trainer does: it resumes, and saves at each step up to STEP. The
// second save is the best. It exits with 2 after an InputError.
#include <iostream>

#include "common/error.h"
#include "support/saves.h"

int main(int argc, char** argv) try {
  using namespace lockstep::checkpoint;
  LOCKSTEP_CHECK(argc == 3);
  const Retention retention = {"val_loss", Mode::kMin, 1, 1};
  RunFolder folder(argv[1]);
  int64_t step = 0;
  if (folder.holds_checkpoints()) {
    const Saved newest = folder.candidates().at(0);
    folder.resume_from(newest);
    folder.retain(retention);
    step = newest.step;
  }
  while (++step <= std::stoll(argv[2])) {
    lockstep::testing::save(folder, step, std::abs(static_cast<double>(step) - 2));
    folder.retain(retention);
  }
} catch (const lockstep::InputError& error) {
  std::cerr << error.what() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 70;
}
