// Decides where weights are when. Resident blocks are refreshed from their owners after each update; the
// others (stage 3, and weight-parallel experts) are gathered into a ring just ahead of each use, and
// overwritten soon after.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "common/weights.h"
#include "engine/train/buckets.h"
#include "engine/train/rank.h"

namespace lockstep::engine {

// The tensors that `rank` gathers for each use of the unit, in order.
std::vector<int> gathered_tensors(const TensorTable& table, int unit, int rank);

class WeightStore {
 public:
  explicit WeightStore(Rank& rank);

  // This rank's master values, laid out as its Shard.
  Span master() const { return master_; }
  // What this rank gives to refreshes and gathers, laid out alike: the masters themselves, or, if they are on
  // the host, a rounded copy that the optimizer keeps up.
  Span published() const { return published_; }

  // Masters start from the rounded weights, unless it `keeps_digits`. publish() must follow.
  void load(const WeightSource& source, bool keeps_digits);
  // Brings the resident weights up to date with what all ranks have published.
  void publish();

  // Announces the units that will be acquired, in order, so that they can be gathered ahead.
  void expect(std::span<const int> units);
  // Releases the previous unit, and makes this one's blocks available.
  void acquire(int unit);
  // A block of the acquired unit, by index or by role. Empty if the model has no such weight.
  Span block(int index) const;
  Span operator[](Role role) const;

 private:
  struct Transfer {
    std::vector<int64_t> bounds;
    Team team;
    PlannedCopy pack;    // Published to wire.
    PlannedCopy unpack;  // Wire to the whole form.
  };

  struct UnitPlan {
    std::vector<Transfer> transfers;
    int64_t gathered_count = 0;
  };

  struct Visit {
    int unit;
    Interval place;  // In the ring.
  };

  template <typename OffsetOf>
  std::vector<Transfer> plan_transfers(const std::vector<int>& tensors, OffsetOf&& block_offset);
  void run(std::vector<Transfer>& transfers, const Span& whole);
  void pack(const CopySegments& copy);
  int64_t gathered_offset(int unit, int block) const;
  bool gather_next();

  Rank& rank_;
  std::vector<int64_t> resident_offsets_;  // By block.
  PlannedCopy local_refresh_;              // Published to resident, for tensors that this rank owns whole.
  std::vector<Transfer> refresh_;
  std::vector<UnitPlan> units_;
  int64_t wire_count_ = 0;
  int64_t prefetch_limit_ = 0;

  Span master_;
  Span published_;
  Span resident_;
  Span ring_;
  Span wire_;

  std::deque<int> expected_;
  std::deque<Visit> gathered_;  // The acquired unit first.
  bool acquired_ = false;
  int64_t ring_head_ = 0;
};

}  // namespace lockstep::engine
