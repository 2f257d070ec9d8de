#include "engine/train/saved_state.h"

#include <algorithm>

#include "common/record.h"
#include "engine/train/rates.h"

namespace lockstep::engine {
namespace {

std::vector<std::string> kinds_of(const Recipe& recipe, const LogicalTensor& tensor) {
  if (!tensor.trainable()) return {kWeightKind};
  const ParameterGroup& group = recipe.groups[tensor.group];
  std::vector<std::string> kinds = {kMasterKind};
  for (const char* kind : state_kinds(group)) kinds.emplace_back(kind);
  if (!recipe.zenflow || !is_adam(group)) return kinds;
  kinds.emplace_back(keys::kAccumulated);
  if (recipe.zenflow->overlap) kinds.emplace_back(kWeightKind);
  return kinds;
}

}  // namespace

SavedTensors saved_tensors(const Setup& setup) {
  const TensorTable& table = setup.table;
  std::vector<std::vector<int64_t>> loads;  // By placement and copy.
  for (const Placement& placement : table.placements()) loads.emplace_back(placement.copies());
  SavedTensors saved;
  for (int index = 0; index < std::ssize(table.tensors()); ++index) {
    const LogicalTensor& tensor = table.tensors()[index];
    SavedTensor& entry = saved[tensor.spec.name] = {tensor.spec.shape, kinds_of(setup.recipe, tensor)};
    if (tensor.count == 0) continue;
    const Placement& placement = table.placement_of(index);
    if (!table.has_master(index)) {  // Whole on every holder.
      entry.first_rank = placement.holders.member(index % placement.holders.size);
      entry.first_length = tensor.count;
      continue;
    }
    std::vector<int64_t>& load = loads[tensor.placement];
    const auto lightest = std::min_element(load.begin(), load.end());
    *lightest += tensor.count;
    const Piece first = table.pieces(index).front();
    entry.rank_stride = placement.holders.stride;
    entry.first_rank =
        first.rank + narrow<int>(lightest - load.begin()) * placement.parts * entry.rank_stride;
    entry.first_length = first.range.size();
    entry.length = tensor.partition_length;
  }
  return saved;
}

}  // namespace lockstep::engine
