#include "engine/model/transformer.h"

#include <algorithm>

namespace lockstep::engine {
namespace {

// Each chunk of the loss reads and writes the head's whole gradient, so short chunks wait on memory. Long
// ones hold more logits, which a large batch, as on a GPU, can afford.
int64_t loss_chunk_rows(const TokenLimits& limits, int64_t vocabulary) {
  constexpr int64_t kCheapLogits = int64_t{1} << 24;
  constexpr int64_t kFewestRows = 128;
  const int64_t longest = std::min(
      limits.chunk_rows, std::max({kFewestRows, kCheapLogits / vocabulary, limits.stretch_rows / 4}));
  return Interval{0, limits.stretch_rows}.part(0, parts_for(limits.stretch_rows, longest)).size();
}

}  // namespace

Transformer::Transformer(Rank& rank, WeightStore& weights, GradientStore* gradients)
    : layers_(rank, weights, gradients),
      model_(rank.setup.model),
      weights_(weights),
      attention_(layers_),
      feed_forward_(layers_) {
  if (model_.has_experts()) experts_.emplace(layers_);
  for (int unit = 0; unit <= rank.table.head_unit(); ++unit) visits_.push_back(unit);
  for (int64_t layer = model_.layer_count - 1; layer >= 0 && layers_.trains(); --layer)
    visits_.push_back(TensorTable::layer_unit(layer));

  const TokenLimits& limits = layers_.limits;
  const int64_t hidden = model_.hidden_size;
  const auto allocate = [&](const char* label, DType dtype, int64_t count, int64_t width,
                            Memory memory = kDeviceMemory) {
    return Rows{rank.scheduler.allocate(label, dtype, count * width, memory), count, width};
  };
  inputs_.resize(layers_.trains() ? model_.layer_count + 1 : 1);
  for (Rows& input : inputs_)
    input = allocate("activations", rank.types.compute, limits.rows, hidden, input_memory(layers_.plan));
  middles_.resize(layers_.keeps_attention() ? model_.layer_count : 1);
  for (Rows& middle : middles_) middle = layers_.store(limits.rows, hidden);

  const int64_t chunk = loss_chunk_rows(limits, model_.vocab_size);
  losses_ = allocate("loss workspace", rank.wide(), 1 + limits.rows, 1).span;
  logits_ = allocate("loss workspace", rank.wide(), chunk, model_.vocab_size);
  const bool in_place = rank.types.compute == rank.wide() || !layers_.trains();
  d_logits_ = in_place ? logits_ : allocate("loss workspace", rank.types.compute, chunk, model_.vocab_size);
}

std::span<const Assignments> Transformer::assignments() const {
  return experts_ ? std::span(experts_->router().assignments()) : std::span<const Assignments>();
}

void Transformer::run(const MicroBatch& batch, const std::function<void(int)>& staged) {
  const bool backward = staged != nullptr;
  weights_.expect(std::span(visits_).first(backward ? visits_.size() : layers_.rank.table.head_unit() + 1));
  if (experts_) experts_->router().begin_micro_batch();
  embed(batch);
  for (int64_t layer = 0; layer < model_.layer_count; ++layer) {
    layers_.enter(TensorTable::layer_unit(layer));
    attention_.forward(batch.layout, layer, input_of(layer), middle_of(layer));
    if (experts_ && model_.is_sparse(layer)) {
      experts_->forward(batch.layout, layer, middle_of(layer), input_of(layer + 1));
    } else {
      feed_forward_.forward(batch.layout, layer, middle_of(layer), input_of(layer + 1));
    }
  }
  head(batch, backward);
  if (!backward) return;
  staged(layers_.rank.table.head_unit());
  for (int64_t layer = model_.layer_count - 1; layer >= 0; --layer) {
    layer_backward(batch, layer);
    staged(TensorTable::layer_unit(layer));
  }
  embed_backward(batch);
  staged(TensorTable::kEmbeddingUnit);
}

void Transformer::embed(const MicroBatch& batch) {
  layers_.enter(TensorTable::kEmbeddingUnit);
  for (const Stretch& stretch : batch.layout.stretches) {
    const Rows out = layers_.outputs.write(input_of(0).of(stretch.rows));
    layers_.scheduler.compute(Embed{slice(batch.ids, stretch.rows), layers_.weight(kVocabulary), out.span});
    layers_.outputs.flush();
  }
}

// Each chunk goes forward and straight back, so only one chunk's logits ever exist.
void Transformer::head(const MicroBatch& batch, bool backward) {
  Scheduler& scheduler = layers_.scheduler;
  layers_.enter(layers_.rank.table.head_unit());
  for (const Stretch& stretch : batch.layout.stretches) {
    const Rows in = layers_.inputs.read(input_of(model_.layer_count).of(stretch.rows));
    const Rows d_in = backward ? layers_.d_residuals.write(layers_.d_residual.of(stretch.rows)) : Rows{};
    const Span targets = slice(batch.targets, stretch.rows);
    const Span losses = losses_.slice(1 + stretch.rows.begin, in.count);
    const int64_t chunks = parts_for(in.count, logits_.count);
    for (int64_t index = 0; index < chunks; ++index) {
      const Interval chunk = Interval{0, in.count}.part(index, chunks);
      const Rows normed = layers_.normalize(kNorm, in.of(chunk));
      const Rows logits = logits_.first(chunk.size());
      const Rows d_logits = d_logits_.first(chunk.size());
      layers_.linear(kVocabulary, kNoBias, normed, logits);
      keep_last_logits(batch, stretch, chunk, logits);
      scheduler.compute(CrossEntropy{logits.span, slice(targets, chunk), batch.label_count,
                                     slice(losses, chunk), d_logits.span, batch.scale});
      if (!backward) continue;
      layers_.linear_backward(kVocabulary, kNoBias, normed, d_logits, layers_.d_normed(chunk.size()));
      layers_.normalize_backward(kNorm, in.of(chunk), d_in.of(chunk), /*accumulate=*/false);
    }
    layers_.d_residuals.flush();
  }
  if (experts_) experts_->router().balance(batch, losses_.first(1));
  scheduler.compute(Sum{slice(losses_, {experts_ ? 0 : 1, 1 + batch.layout.rows}), batch.loss_sum});
}

void Transformer::keep_last_logits(const MicroBatch& batch, const Stretch& stretch, Interval chunk,
                                   const Rows& logits) {
  if (batch.last_logits.empty() || stretch.own.end < batch.layout.length) return;
  for (int64_t row = chunk.begin; row < chunk.end; ++row) {
    if ((row + 1) % stretch.own.size() != 0) continue;
    const Span to = batch.last_logits.slice(row / stretch.own.size() * logits.width, logits.width);
    layers_.scheduler.compute(Copy{logits.span.slice((row - chunk.begin) * logits.width, logits.width), to});
  }
}

void Transformer::layer_backward(const MicroBatch& batch, int64_t layer) {
  layers_.enter(TensorTable::layer_unit(layer));
  // The last layer's attention is still in the place that all share.
  if (!layers_.keeps_attention() && layer + 1 < model_.layer_count)
    attention_.forward(batch.layout, layer, input_of(layer), middle_of(layer));
  if (experts_ && model_.is_sparse(layer)) {
    experts_->backward(batch, layer, middle_of(layer));
  } else {
    feed_forward_.backward(batch.layout, layer, middle_of(layer));
  }
  attention_.backward(batch.layout, layer, input_of(layer));
}

void Transformer::embed_backward(const MicroBatch& batch) {
  layers_.enter(TensorTable::kEmbeddingUnit, /*needs_weights=*/false);
  if (!layers_.trains(kVocabulary)) return;
  const Span d_table = layers_.gradient(kVocabulary).staging;
  if (!model_.tied_head) layers_.scheduler.compute(Zero{d_table});  // Otherwise the head's gradient is there.
  for (const Stretch& stretch : batch.layout.stretches) {
    const Rows d_out = layers_.d_residuals.read(layers_.d_residual.of(stretch.rows));
    layers_.scheduler.compute(
        EmbedBackward{slice(batch.ids, stretch.rows), d_out.span, d_table, model_.pad_token_id.value_or(-1)});
  }
}

}  // namespace lockstep::engine
