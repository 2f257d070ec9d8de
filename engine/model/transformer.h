// One micro-batch through the model: the one layer loop. Recomputation, offload, sequence and expert
// parallelism are all policies of the blocks that it calls.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/model/attention_block.h"
#include "engine/model/expert_block.h"
#include "engine/model/feed_forward_block.h"

namespace lockstep::engine {

class Transformer {
 public:
  // Without `gradients` it only runs forward, and keeps nothing of a layer once the next has begun.
  Transformer(Rank& rank, WeightStore& weights, GradientStore* gradients);

  void upload_tables() { attention_.upload_tables(); }
  // Calls `staged(unit)` as soon as each unit's gradients are in the staging buffer. Without it, only goes
  // forward.
  void run(const MicroBatch& batch, const std::function<void(int)>& staged = {});

  // By layer, of the latest micro-batch. Empty for a dense model.
  std::span<const Assignments> assignments() const;

 private:
  const Rows& input_of(int64_t layer) const { return inputs_[layer % std::ssize(inputs_)]; }
  const Rows& middle_of(int64_t layer) const { return middles_[layer % std::ssize(middles_)]; }

  void embed(const MicroBatch& batch);
  void head(const MicroBatch& batch, bool backward);
  void keep_last_logits(const MicroBatch& batch, const Stretch& stretch, Interval chunk, const Rows& logits);
  void layer_backward(const MicroBatch& batch, int64_t layer);
  void embed_backward(const MicroBatch& batch);

  Layers layers_;
  const ModelSpec& model_;
  WeightStore& weights_;
  AttentionBlock attention_;
  FeedForwardBlock feed_forward_;
  std::optional<ExpertBlock> experts_;
  std::vector<int> visits_;

  // The residual stream: before each layer and after the last, and between each layer's halves.
  std::vector<Rows> inputs_;
  std::vector<Rows> middles_;
  Span losses_;  // The balancing loss's share, then each row's.
  Rows logits_;  // For one chunk of the loss.
  Rows d_logits_;
};

}  // namespace lockstep::engine
