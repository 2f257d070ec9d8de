// Which rank owns which elements. Only diagnosis needs it: the intended maths has no shards.
#pragma once

#include <vector>

#include "common/record.h"
#include "oracles/report.h"

namespace lockstep::oracles::update {

enum class Sharding {
  kFlat,       // A group's tensors end to end, cut into equal parts: ZeRO stages 1 and 2.
  kPerTensor,  // Each tensor cut into equal parts: ZeRO stage 3.
  kByRows,     // Each tensor cut along its first axis: FSDP2.
};

// The non-empty shards of each parameter, in the order of the recipe's groups.
using Layout = std::vector<std::vector<Shard>>;

// A key of zero_optimization in header.deepspeed, or null.
const Json::Value& zero_setting(const RunHeader& header, const char* key);

Layout make_layout(const RunHeader& header, Sharding sharding);

// The same shards, by the indices of each sampled parameter's sample.
Layout in_samples(const RunHeader& header, Layout layout);

// What header.deepspeed says; empty without a config, at stage 0, and if experts are placed apart, which also
// moves the other tensors' shards.
std::optional<Sharding> stated_sharding(const RunHeader& header);

}  // namespace lockstep::oracles::update
