// Brings values from files into a rank's buffers. Small reads, soon awaited, keep the host's share of memory
// small.
#pragma once

#include <initializer_list>

#include "engine/device/scheduler.h"
#include "engine/train/interval.h"

namespace lockstep::engine {

class Loader {
 public:
  explicit Loader(Scheduler& scheduler) : scheduler_(scheduler) {}

  // Each target gets `range`, which read(chunk) gives piece by piece.
  template <typename ReadChunk>
  void load(Interval range, std::initializer_list<Span> targets, const ReadChunk& read) {
    constexpr int64_t kChunk = int64_t{1} << 20;
    for (int64_t done = 0; done < range.size(); done += kChunk) {
      const int64_t count = std::min(kChunk, range.size() - done);
      const Tensor values = read(Interval{range.begin + done, range.begin + done + count});
      for (const Span& to : targets) scheduler_.run_at(to.memory, Upload{values, to.slice(done, count)});
      if ((pending_ += count) < kChunk) continue;
      scheduler_.synchronize_all();
      pending_ = 0;
    }
  }

 private:
  Scheduler& scheduler_;
  int64_t pending_ = 0;
};

}  // namespace lockstep::engine
