#include "engine/train/weight_store.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/train/loader.h"

namespace lockstep::engine {

std::vector<int> gathered_tensors(const TensorTable& table, int unit, int rank) {
  std::vector<int> gathered;
  for (const int index : table.units()[unit].blocks) {
    const Block& block = table.blocks()[index];
    if (!block.resident && table.holds(rank, index))
      gathered.insert(gathered.end(), block.tensors.begin(), block.tensors.end());
  }
  return gathered;
}

template <typename OffsetOf>
std::vector<WeightStore::Transfer> WeightStore::plan_transfers(const std::vector<int>& tensors,
                                                               OffsetOf&& block_offset) {
  const TensorTable& table = rank_.table;
  std::map<int, std::vector<int>> by_placement;
  for (const int tensor : tensors) by_placement[table.tensors()[tensor].placement].push_back(tensor);
  std::vector<Transfer> transfers;
  for (const auto& [index, members] : by_placement) {
    const Placement& placement = table.placements()[index];
    for (Bucket& bucket : make_buckets(table, members, rank_.setup.plan.allgather_bucket_size)) {
      wire_count_ = std::max(wire_count_, bucket.size());
      Transfer& transfer =
          transfers.emplace_back(Transfer{std::move(bucket.bounds), placement.sharers(rank_.index)});
      for (const Passage& passage : bucket.passages) {
        const LogicalTensor& tensor = table.tensors()[passage.tensor];
        const int64_t whole_offset =
            block_offset(tensor.block) + tensor.offset_in_block + passage.range.begin;
        transfer.unpack.add(passage.wire_offset, whole_offset, passage.range.size());
        if (passage.part != placement.part_of(rank_.index)) continue;
        transfer.pack.add(rank_.shard_offset(passage.tensor, passage.range.begin), passage.wire_offset,
                          passage.range.size());
      }
    }
  }
  return transfers;
}

WeightStore::WeightStore(Rank& rank) : rank_(rank) {
  const TensorTable& table = rank.table;
  int64_t resident_count = 0;
  std::vector<int> refreshed;
  for (const Block& block : table.blocks()) {
    resident_offsets_.push_back(resident_count);
    if (!block.resident || !table.placements()[block.placement].holders.has(rank.index)) continue;
    for (const int index : block.tensors) {
      const LogicalTensor& tensor = table.tensors()[index];
      if (!tensor.trainable()) continue;
      if (table.placement_of(index).parts == 1 && rank.weight_memory() == kDeviceMemory) {
        local_refresh_.add(rank.shard_offset(index, 0), resident_count + tensor.offset_in_block,
                           tensor.count);
      } else {
        refreshed.push_back(index);
      }
    }
    resident_count += block.count;
  }
  refresh_ = plan_transfers(refreshed, [&](int block) { return resident_offsets_[block]; });

  int64_t largest_unit = 0;
  int64_t largest_layer = 0;
  for (int unit = 0; unit < std::ssize(table.units()); ++unit) {
    const std::vector<int> gathered = gathered_tensors(table, unit, rank.index);
    int64_t count = 0;
    // Ranks that hold fewer experts must still prefetch at the same moments, so all make room for rank 0's.
    for (const int tensor : gathered_tensors(table, unit, 0)) count += table.tensors()[tensor].count;
    units_.push_back(
        {plan_transfers(gathered, [&](int block) { return gathered_offset(unit, block); }), count});
    largest_unit = std::max(largest_unit, count);
    if (unit != TensorTable::kEmbeddingUnit && unit < table.head_unit())
      largest_layer = std::max(largest_layer, count);
  }
  // Two layers ahead hide a gather as well as any more would.
  const Plan& plan = rank.setup.plan;
  prefetch_limit_ = plan.overlap_comm ? std::min(plan.prefetch_bucket_size, 2 * largest_layer) : 0;

  Scheduler& scheduler = rank.scheduler;
  if (rank.state_memory() == kHostMemory) {
    master_ =
        scheduler.allocate("master weights", rank.types.master, rank.shard.trainable_count, kHostMemory);
    published_ =
        scheduler.allocate("weight shard", rank.types.compute, rank.shard.count, rank.weight_memory());
  } else {
    published_ = master_ = scheduler.allocate("master weights", rank.types.master, rank.shard.count);
  }
  resident_ = scheduler.allocate("weights", rank.types.compute, resident_count);
  ring_ = scheduler.allocate("gathered weights", rank.types.compute, largest_unit + prefetch_limit_);
  wire_ = scheduler.allocate("weight bucket", rank.types.compute, wire_count_);
}

void WeightStore::load(const WeightSource& source, bool keeps_digits) {
  Loader loader(rank_.scheduler);
  const auto upload = [&](const ParameterSpec& spec, Interval range, std::initializer_list<Span> targets) {
    loader.load(range, targets, [&](Interval chunk) {
      Tensor stored = source.read(spec, chunk.begin, chunk.end);
      if (keeps_digits) return stored;
      Tensor rounded(rank_.types.compute, {chunk.size()});
      convert(stored.data(), stored.dtype(), rounded.mutable_data(), rounded.dtype(), chunk.size());
      return rounded;
    });
  };
  for (int index = 0; index < std::ssize(rank_.table.tensors()); ++index) {
    const LogicalTensor& tensor = rank_.table.tensors()[index];
    if (!rank_.table.holds(rank_.index, tensor.block)) continue;
    const Interval owned = rank_.table.owned(index, rank_.index);
    const Interval place = rank_.shard.tensors[index];
    if (!rank_.table.has_master(index)) {
      upload(tensor.spec, {0, tensor.count},
             {block(tensor.block).slice(tensor.offset_in_block, tensor.count)});
    } else if (tensor.trainable() && rank_.state_memory() == kHostMemory) {
      upload(tensor.spec, owned, {slice(published_, place), slice(master_, place)});
    } else {
      upload(tensor.spec, owned, {slice(published_, place)});
    }
  }
}

void WeightStore::pack(const CopySegments& copy) {
  if (copy.from.memory == kDeviceMemory) return rank_.scheduler.beside_collectives(copy);
  for (const Segment& segment : copy.segments)
    rank_.scheduler.transfer(copy.from.slice(segment.from, segment.count),
                             copy.to.slice(segment.to, segment.count));
}

void WeightStore::run(std::vector<Transfer>& transfers, const Span& whole) {
  for (Transfer& transfer : transfers) {
    if (!transfer.pack.empty()) pack(transfer.pack.between(published_, wire_));
    rank_.scheduler.communicate(
        AllGather{wire_.first(transfer.bounds.back()), transfer.bounds, transfer.team});
    rank_.scheduler.beside_collectives(transfer.unpack.between(wire_, whole));
  }
}

void WeightStore::publish() {
  LOCKSTEP_CHECK(expected_.empty() &&
                 std::ssize(gathered_) == (acquired_ ? 1 : 0));  // Or they would be stale.
  if (!local_refresh_.empty()) rank_.scheduler.compute(local_refresh_.between(published_, resident_));
  run(refresh_, resident_);
}

int64_t WeightStore::gathered_offset(int unit, int block) const {
  int64_t offset = 0;
  for (const int index : rank_.table.units()[unit].blocks) {
    if (index == block) return offset;
    if (!rank_.table.blocks()[index].resident && rank_.table.holds(rank_.index, index))
      offset += rank_.table.blocks()[index].count;
  }
  throw InternalError("a block was asked of a unit that does not use it");
}

void WeightStore::expect(std::span<const int> units) {
  expected_.insert(expected_.end(), units.begin(), units.end());
}

// Gathers the next expected unit, unless that would overwrite one still needed or run too far ahead. The
// scheduler makes the gather wait for the last readers of its place.
bool WeightStore::gather_next() {
  if (expected_.empty()) return false;
  UnitPlan& unit = units_[expected_.front()];
  const int64_t begin = ring_head_ + unit.gathered_count <= ring_.count ? ring_head_ : 0;
  const Interval place{begin, begin + unit.gathered_count};
  int64_t ahead = 0;
  for (const Visit& visit : gathered_) {
    if (std::max(visit.place.begin, place.begin) < std::min(visit.place.end, place.end)) return false;
    if (&visit != &gathered_.front()) ahead += visit.place.size();
  }
  if (!gathered_.empty() && ahead >= prefetch_limit_) return false;
  run(unit.transfers, slice(ring_, place));
  gathered_.push_back({expected_.front(), place});
  expected_.pop_front();
  ring_head_ = place.end;
  return true;
}

void WeightStore::acquire(int unit) {
  if (std::exchange(acquired_, true)) gathered_.pop_front();
  while (gather_next()) {
  }
  LOCKSTEP_CHECK(!gathered_.empty() && gathered_.front().unit == unit);
}

Span WeightStore::block(int index) const {
  const Block& block = rank_.table.blocks()[index];
  if (block.resident) return resident_.slice(resident_offsets_[index], block.count);
  const Visit& visit = gathered_.front();
  return slice(ring_, visit.place).slice(gathered_offset(visit.unit, index), block.count);
}

Span WeightStore::operator[](Role role) const {
  const int index = rank_.table.block_of(gathered_.front().unit, role, rank_.index);
  return index < 0 ? Span{} : block(index);
}

}  // namespace lockstep::engine
