#include "engine/train/saver.h"

#include <chrono>
#include <utility>

#include "common/checkpoint/disk.h"

namespace lockstep::engine {
namespace {

void await(std::future<void>& work) {
  if (work.valid()) work.get();
}

bool is_running(std::future<void>& work) {
  if (work.valid() && work.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return true;
  await(work);
  return false;
}

}  // namespace

void Saver::save(Trainer& trainer, int64_t step, bool awaited) {
  trainer.synchronize();  // The host's barriers need an idle device.
  finish();
  RankState state = trainer.capture(target_.layout);
  state.counters.step = step;
  if (communicator_.rank() == 0) commit_ = target_.begin(state.counters);
  communicator_.barrier();
  uncommitted_ = true;
  policy_ = awaited ? std::launch::deferred : std::launch::async;
  writing_ = std::async(policy_, [&target = target_, rank = communicator_.rank(), draft = target_.draft(step),
                                  tensors = std::move(state.tensors)]() mutable {
    const std::filesystem::path file = write_rank_file(draft.folder, rank, draft.id, std::move(tensors));
    if (target.durable) checkpoint::sync_to_disk(file);
  });
  if (awaited) finish();
}

bool Saver::still_writing() {
  is_running(committing_);  // A failed commit must not wait for the next save to be noticed.
  return is_running(writing_);
}

void Saver::commit() {
  if (std::exchange(uncommitted_, false) && communicator_.rank() == 0)
    committing_ = std::async(policy_, std::exchange(commit_, nullptr));
}

void Saver::finish() {
  await(writing_);
  if (uncommitted_) communicator_.barrier();
  commit();
  await(committing_);
}

}  // namespace lockstep::engine
