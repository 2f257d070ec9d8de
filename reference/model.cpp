#include "reference/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/error.h"
#include "common/record.h"
#include "reference/nn/attention.h"
#include "reference/nn/experts.h"
#include "reference/nn/feed_forward.h"
#include "reference/nn/stacking.h"
#include "reference/nn/vocabulary.h"

namespace lockstep::reference {
namespace {

using nn::Matrix;

// h = x + attention(norm(x)),  y = h + feed_forward(norm(h))
template <typename T>
class DecoderLayer {
 public:
  DecoderLayer(nn::Pass<T>& pass, const nn::LayerLayout& layout, const nn::Rotation<T>& rotation)
      : pass_(pass),
        attention_norm_(pass, layout.attention_norm),
        attention_(pass, layout.attention, rotation),
        feed_forward_norm_(pass, layout.feed_forward_norm),
        feed_forward_(pass, layout.feed_forward) {
    if (layout.experts) experts_.emplace(pass, *layout.experts);
  }

  Matrix<T> forward(const Matrix<T>& x) {
    const Matrix<T> h = pass_.round(x + attention_.forward(attention_norm_.forward(x)));
    Matrix<T> n = feed_forward_norm_.forward(h);
    return pass_.round(h +
                       (experts_ ? experts_->forward(std::move(n)) : feed_forward_.forward(std::move(n))));
  }

  Matrix<T> backward(const Matrix<T>& dy) {
    Matrix<T> dn = experts_ ? experts_->backward(dy) : feed_forward_.backward(dy);
    const Matrix<T> dh = pass_.round(dy + feed_forward_norm_.backward(std::move(dn)));
    return pass_.round(dh + attention_norm_.backward(attention_.backward(dh)));
  }

 private:
  nn::Pass<T>& pass_;
  nn::RmsNorm<T> attention_norm_;
  nn::SelfAttention<T> attention_;
  nn::RmsNorm<T> feed_forward_norm_;
  nn::GatedFeedForward<T> feed_forward_;
  std::optional<nn::Experts<T>> experts_;
};

// What all DecoderLayers keep between forward and backward, for one token.
int64_t kept_values_per_token(const ModelSpec& spec) {
  const int64_t attention = (3 * spec.head_count + 3 * spec.kv_head_count) * spec.head_dim;
  const int64_t experts = 2 * spec.experts.per_token * (spec.hidden_size + spec.experts.width);
  return spec.layer_count *
         (4 * spec.hidden_size + attention + std::max(2 * spec.intermediate_size, experts));
}

// The layers in order, and then in reverse.
template <typename T>
class LayerStack {
 public:
  LayerStack(nn::Pass<T>& pass, const nn::Layout& layout, const nn::Rotation<T>& rotation,
             const TransformerOptions& options)
      : pass_(pass), layout_(layout), rotation_(rotation), options_(options), layers_(layout.layers.size()) {}

  Matrix<T> forward(Matrix<T> x) {
    const int64_t kept_bytes = kept_values_per_token(pass_.spec) * x.rows() * int64_t{sizeof(T)};
    const bool recompute = kept_bytes > options_.activation_budget_bytes;
    for (size_t i = 0; i < layers_.size(); ++i) {
      report("forward", i);
      if (recompute && !pass_.done()) restarts_.push_back({x, pass_.round});
      x = start(i, x);
      if (recompute || pass_.done()) layers_[i].reset();
    }
    return x;
  }

  Matrix<T> backward(Matrix<T> dy) {
    for (size_t i = layers_.size(); i-- > 0 && !pass_.done();) {
      report("backward", i);
      if (!layers_[i]) {
        std::swap(pass_.round, restarts_[i].round);
        start(i, restarts_[i].input);
        std::swap(pass_.round, restarts_[i].round);
      }
      dy = layers_[i]->backward(dy);
      layers_[i].reset();
    }
    return dy;
  }

 private:
  // Enough to repeat a layer's forward bit for bit.
  struct Restart {
    Matrix<T> input;
    nn::Rounding<T> round;
  };

  Matrix<T> start(size_t i, const Matrix<T>& x) {
    return layers_[i].emplace(pass_, layout_.layers[i], rotation_).forward(x);
  }

  void report(std::string_view direction, size_t i) const {
    if (options_.progress)
      options_.progress(fmt::format("{}, layer {} of {}", direction, i + 1, layers_.size()));
  }

  nn::Pass<T>& pass_;
  const nn::Layout& layout_;
  const nn::Rotation<T>& rotation_;
  const TransformerOptions& options_;
  std::vector<std::optional<DecoderLayer<T>>> layers_;
  std::vector<Restart> restarts_;
};

}  // namespace

std::vector<int64_t> TokenBatch::labelled_rows() const {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row + 1 < std::ssize(labels); ++row) {
    if ((row + 1) % length != 0 && labels[row + 1] != kIgnoredLabel) rows.push_back(row);
  }
  return rows;
}

double PassResult::loss() const {
  if (token_losses.empty()) return balancing_loss;
  const double sum = std::accumulate(token_losses.begin(), token_losses.end(), 0.0);
  return sum / static_cast<double>(token_losses.size()) + balancing_loss;
}

template <typename T>
struct Transformer<T>::State {
  State(const ModelSpec& model, WeightReader reader, TransformerOptions chosen)
      : spec(model),
        options(std::move(chosen)),
        layout(spec),
        weights(layout, nn::unstacking_reader(layout, std::move(reader)), options.weight_type,
                options.weight_budget_bytes),
        frequencies(nn::rotary_frequencies(spec.rope, spec.head_dim)) {
    for (double& frequency : frequencies) frequency = round_to(options.frequency_type, frequency);
  }

  ModelSpec spec;
  TransformerOptions options;
  nn::Layout layout;
  nn::Weights<T> weights;
  std::vector<double> frequencies;
};

template <typename T>
Transformer<T>::Transformer(const ModelSpec& spec, WeightReader weights, TransformerOptions options)
    : state_(std::make_unique<State>(spec, std::move(weights), std::move(options))) {}

template <typename T>
Transformer<T>::~Transformer() = default;

template <typename T>
PassResult Transformer<T>::run(const TokenBatch& batch, double gradient_scale, const GradientSink<T>& sink,
                               const std::optional<PassNoise>& noise, const std::vector<bool>& wanted) {
  LOCKSTEP_CHECK(batch.length > 0 && !batch.ids.empty() && std::ssize(batch.ids) % batch.length == 0);
  LOCKSTEP_CHECK(batch.labels.size() == batch.ids.size());
  for (const std::vector<int64_t>* by_row : {&batch.mask, &batch.positions, &batch.documents})
    LOCKSTEP_CHECK(by_row->empty() || by_row->size() == batch.ids.size());
  State& model = *state_;
  nn::Peak forward_peak = 0;
  nn::Peak backward_peak = 0;
  const GradientSink<T> stacking_sink = nn::StackingSink<T>(model.layout, sink);
  nn::Pass<T> pass{model.spec, batch, model.weights, stacking_sink, model.options.threads};
  for (const nn::Layout::Place& place : model.layout.places)
    pass.awaited.push_back(wanted.empty() || wanted.at(place.stored));
  pass.capacity_factor = model.options.expert_capacity_factor;
  pass.narrow_balancing = noise && noise->narrow_balancing;
  if (model.options.keep_token_squares) pass.token_squares.resize(pass.awaited.size());
  pass.routers.resize(model.spec.experts.layers.size());
  for (size_t layer = 0; layer < batch.routings.size(); ++layer)
    pass.routers.at(layer).routing = batch.routings[layer];
  if (noise) pass.round = nn::Rounding<T>(noise->type, noise->seed, &forward_peak);

  const nn::Rotation<T> rotation(model.frequencies, model.spec.rope.attention_factor, batch, pass.round);
  nn::Vocabulary<T> vocabulary(pass, model.layout, model.options.logit_budget_bytes);
  LayerStack<T> layers(pass, model.layout, rotation, model.options);
  nn::RmsNorm<T> final_norm(pass, model.layout.final_norm);

  PassResult result;
  const Matrix<T> hidden = final_norm.forward(layers.forward(vocabulary.embed()));
  result.narrow_norm_gains = std::move(pass.narrow_norm_gains);
  if (model.spec.has_experts()) {
    const auto labels = static_cast<double>(std::max<size_t>(1, batch.labelled_rows().size()));
    result.balancing_loss = nn::balancing_loss(pass, gradient_scale * labels);
  }
  if (model.options.keep_last_logits) result.last_logits = nn::values_of(vocabulary.last_logits(hidden));
  nn::Rounding<T> round_logits = pass.round.fork(0);
  pass.round.watch(&backward_peak);
  const Matrix<T> d_hidden =
      vocabulary.loss_and_backward(hidden, gradient_scale, round_logits, result.token_losses);
  if (!pass.done()) vocabulary.embed_backward(layers.backward(final_norm.backward(d_hidden)));

  result.token_squares.resize(pass.token_squares.size());
  for (size_t i = 0; i < pass.token_squares.size(); ++i)
    result.token_squares[model.layout.places[i].stored] += pass.token_squares[i];
  result.routers = std::move(pass.routers);
  result.forward_peak = forward_peak;
  result.backward_peak = backward_peak;
  return result;
}

template class Transformer<float>;
template class Transformer<double>;

}  // namespace lockstep::reference
