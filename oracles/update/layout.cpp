#include "oracles/update/layout.h"

#include <algorithm>
#include <numeric>

namespace lockstep::oracles::update {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

bool places_experts_apart(const RunHeader& header) {
  if (!header.model || !header.model->has_experts() || !header.deepspeed.isObject()) return false;
  const Json::Value& section = header.deepspeed["lockstep"];
  const auto above_one = [&](const char* key) {
    return section[key].isNumeric() && section[key].asDouble() > 1;
  };
  return section.isObject() && (above_one("expert_parallel_size") || above_one("weight_parallel_size"));
}

// A tensor that starts at `offset` in a buffer of which each rank owns `stride` elements.
std::vector<Shard> cut(int64_t offset, int64_t count, int64_t stride) {
  std::vector<Shard> shards;
  for (int64_t begin = 0; begin < count; begin = shards.back().end) {
    const int64_t rank = (offset + begin) / stride;
    shards.push_back({static_cast<int>(rank), begin, std::min(count, (rank + 1) * stride - offset)});
  }
  return shards;
}

std::vector<int> flat_order(const RunHeader& header, const ParameterGroup& group) {
  std::vector<int> order(group.parameters.size());
  std::iota(order.begin(), order.end(), 0);
  if (group.optimizer == Optimizer::kMuon) {
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return group.parameters[a].shape > group.parameters[b].shape; });
  }
  if (zero_setting(header, "round_robin_gradients") != true) return order;
  std::vector<int> dealt;
  for (int rank = 0; rank < header.world_size; ++rank) {
    for (size_t i = rank; i < order.size(); i += header.world_size) dealt.push_back(order[i]);
  }
  return dealt;
}

}  // namespace

const Json::Value& zero_setting(const RunHeader& header, const char* key) {
  if (!header.deepspeed.isObject()) return Json::Value::nullSingleton();
  const Json::Value& section = header.deepspeed["zero_optimization"];
  return section.isObject() ? section[key] : Json::Value::nullSingleton();
}

Layout make_layout(const RunHeader& header, Sharding sharding) {
  const int64_t ranks = header.world_size;
  Layout layout;
  for (const ParameterGroup& group : header.recipe.groups) {
    const size_t first = layout.size();
    layout.resize(first + group.parameters.size());
    int64_t total = 0;
    for (const ParameterSpec& parameter : group.parameters) total += element_count(parameter.shape);
    int64_t offset = 0;
    for (const int i : flat_order(header, group)) {
      const Shape& shape = group.parameters[i].shape;
      const int64_t count = element_count(shape);
      if (count == 0) continue;
      const int64_t units = sharding == Sharding::kByRows && !shape.empty() ? shape[0] : count;
      layout[first + i] = sharding == Sharding::kFlat
                              ? cut(offset, count, 2 * divide_up(total, 2 * ranks))
                              : cut(0, count, divide_up(units, ranks) * (count / units));
      offset += count;
    }
  }
  return layout;
}

Layout in_samples(const RunHeader& header, Layout layout) {
  auto shards = layout.begin();
  for (const ParameterGroup& group : header.recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters) {
      if (const ElementSample* sample = header.sample_of(parameter.name)) {
        for (Shard& shard : *shards)
          shard = {shard.rank, sample->count_before(shard.begin), sample->count_before(shard.end)};
        std::erase_if(*shards, [](const Shard& shard) { return shard.begin == shard.end; });
      }
      ++shards;
    }
  }
  return layout;
}

std::optional<Sharding> stated_sharding(const RunHeader& header) {
  const Json::Value& stage = zero_setting(header, "stage");
  if (!stage.isInt() || stage.asInt() < 1 || places_experts_apart(header)) return std::nullopt;
  return stage.asInt() == 3 ? Sharding::kPerTensor : Sharding::kFlat;
}

}  // namespace lockstep::oracles::update
