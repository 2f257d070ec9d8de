// Writes one rank's checkpoints while training goes on. At most one is under way.
#pragma once

#include <filesystem>
#include <functional>
#include <future>
#include <string>

#include "engine/train/trainer.h"

namespace lockstep::engine {

// Where checkpoints go. It is the same on all ranks.
struct SaveTarget {
  struct Draft {
    std::filesystem::path folder;
    std::string id;
  };
  using Commit = std::function<void()>;

  SavedTensors layout;
  bool durable = true;  // Whether files must be on the disk before the commit.
  std::function<Draft(int64_t step)> draft;
  // On rank 0: makes the draft's folder. The result is called once all ranks' files are in it, maybe on
  // another thread, and is over before the next checkpoint begins.
  std::function<Commit(const Counters&)> begin;
};

// All ranks make the same calls. One that fails to write throws from its next call.
class Saver {
 public:
  Saver(const SaveTarget& target, Communicator& communicator)
      : target_(target), communicator_(communicator) {}

  // Waits for the previous checkpoint, and for a copy of the state on the host. With `awaited`, for this one
  // too.
  void save(Trainer& trainer, int64_t step, bool awaited);
  // Whether this rank's file is not yet written.
  bool still_writing();
  // Once no rank is still writing. It does nothing if there is nothing to commit.
  void commit();
  // Returns once the last checkpoint is committed.
  void finish();

 private:
  const SaveTarget& target_;
  Communicator& communicator_;
  bool uncommitted_ = false;
  std::launch policy_ = std::launch::async;
  SaveTarget::Commit commit_;
  std::future<void> writing_;
  std::future<void> committing_;
};

}  // namespace lockstep::engine
