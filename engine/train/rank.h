// What every part of one rank's trainer works with.
#pragma once

#include <optional>

#include "common/model_spec.h"
#include "common/plan.h"
#include "common/recipe.h"
#include "engine/device/scheduler.h"
#include "engine/train/tensor_table.h"

namespace lockstep::engine {

// Everything that is the same on all ranks.
struct Setup {
  Setup(ModelSpec model_spec, Recipe run_recipe, const Plan& run_plan, int64_t length,
        std::optional<int64_t> evaluated = {})
      : model(std::move(model_spec)),
        recipe(std::move(run_recipe)),
        plan(run_plan),
        sample_length(length),
        batch_size(plan.global_batch_size()),
        evaluated_samples(evaluated),
        table(model, recipe, plan) {}

  ModelSpec model;
  Recipe recipe;
  Plan plan;
  int64_t sample_length;
  // Samples in an update. A resumed run keeps its own, which may leave the plan's last micro-batches short.
  int64_t batch_size;
  // If set, the run only goes forward, over this many samples. The recipe then has no groups.
  std::optional<int64_t> evaluated_samples;
  TensorTable table;

  Interval samples_of(int64_t step) const {
    const int64_t end = evaluated_samples.value_or(INT64_MAX);
    return {std::min(step * batch_size, end), std::min((step + 1) * batch_size, end)};
  }
};

struct Rank {
  Rank(const Setup& run_setup, Device& device, Communicator& communicator)
      : setup(run_setup),
        table(setup.table),
        types(setup.recipe.types),
        index(communicator.rank()),
        shard(table, index),
        scheduler(device, communicator, setup.plan.overlap_comm) {}

  DType wide() const { return wide_type(types.compute); }

  // Where master values and optimizer state live, and are updated.
  Memory state_memory() const { return setup.plan.offload_optimizer ? kHostMemory : kDeviceMemory; }
  // Where the shard of weights lives that gathers read.
  Memory weight_memory() const { return setup.plan.offload_parameters ? kHostMemory : kDeviceMemory; }

  // The ranks that share this one's samples.
  Team sequence_team() const {
    return Team{0, 1, table.ranks()}.run_of(index, setup.plan.sequence_parallel_size);
  }

  // Where in the shard's buffers an owned element of a tensor lies.
  int64_t shard_offset(int tensor, int64_t element) const {
    return shard.tensors[tensor].begin + element - table.owned(tensor, index).begin;
  }

  const Setup& setup;
  const TensorTable& table;
  const Types& types;
  const int index;
  const Shard shard;
  Scheduler scheduler;
};

}  // namespace lockstep::engine
