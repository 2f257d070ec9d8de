// The transformer, forward and backward: exactly, or as a trainer of some precision might compute it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "common/model_spec.h"
#include "reference/routing.h"

namespace lockstep::reference {

// Sequences of one length, row-major. Labels are unshifted: position t is asked for labels[t + 1].
// Ids lie in the vocabulary, and so do labels other than kIgnoredLabel.
struct TokenBatch {
  int64_t length = 0;
  std::vector<int64_t> ids;
  std::vector<int64_t> labels;
  // By layer, or empty: the decisions that routers follow. They make those that are missing.
  std::vector<Routing> routings;
  // By row, or empty.
  std::vector<int64_t> mask;       // 0 for padding.
  std::vector<int64_t> positions;  // Of the rotation only.
  std::vector<int64_t> documents;
  // A padding token may have no key left to attend to. Fused kernels then give 0, and transformers' eager
  // attention gives the mean over the whole sequence, the future included.
  bool blind_rows_average = false;

  bool is_padding(int64_t row) const { return !mask.empty() && mask[row] == 0; }
  // Whatever causality and windows say.
  bool hides(int64_t key_row, int64_t query_row) const {
    return is_padding(key_row) || (!documents.empty() && documents[key_row] != documents[query_row]);
  }

  // The rows that are asked for a label, in order.
  std::vector<int64_t> labelled_rows() const;
};

// Parameters are named by their position in ModelSpec::parameters().
using WeightReader = std::function<Tensor(int parameter)>;
// Called once for each parameter, as soon as its gradient is whole. The values are gone after the call.
template <typename T>
using GradientSink = std::function<void(int parameter, std::span<const T> gradient)>;

struct TransformerOptions {
  int threads = 1;  // No bit of the result depends on it.
  std::function<void(std::string_view)> progress;
  DType weight_type = DType::kF64;     // Weights are rounded to this type first, as under autocast.
  DType frequency_type = DType::kF64;  // Likewise the rotary frequencies.
  double expert_capacity_factor = 0;   // As in Recipe.
  bool keep_last_logits = false;
  bool keep_token_squares = false;
  // Weights that fit are converted once; others each time they are used.
  int64_t weight_budget_bytes = int64_t{64} << 20;
  // If the activations do not fit, backward computes each layer again from its input.
  int64_t activation_budget_bytes = int64_t{1280} << 20;
  // Logits are computed for as many tokens at a time as fit.
  int64_t logit_budget_bytes = int64_t{128} << 20;
};

// Makes a pass round wherever a trainer that computes in `type` may. Each seed gives other errors.
struct PassNoise {
  DType type;
  uint64_t seed;
  // As in transformers, the balancing loss takes its own softmax, in `type`, and counts its own choices.
  bool narrow_balancing = false;
};

struct RouterResult {
  Routing routing;
  std::vector<double> probabilities;  // [tokens, experts]
  std::vector<double> weights;        // Of each choice, dropped or not.
};

struct PassResult {
  std::vector<double> token_losses;   // One for each of labelled_rows().
  double balancing_loss = 0;          // Times its weight.
  std::vector<RouterResult> routers;  // By layer; a dense layer's is empty.
  std::vector<double> last_logits;    // [sequences, vocabulary], if asked for.
  // By parameter, if asked for: the squared norms of each token's own part of the gradient, summed.
  std::vector<double> token_squares;
  // With noise: the largest magnitudes that were held in its type. The pass itself does not overflow there.
  double forward_peak = 0;
  double backward_peak = 0;
  // 1 / rms of each input to a norm so narrow that rounding can cancel all of its values at once.
  std::vector<double> narrow_norm_gains;

  // The mean of token_losses, or 0 if there are none, plus the balancing loss.
  double loss() const;
};

// T is double, or float for a noisy pass of fp32 or coarser.
template <typename T>
class Transformer {
 public:
  Transformer(const ModelSpec& spec, WeightReader weights, TransformerOptions options = {});
  ~Transformer();

  // Hands `sink` the gradients of gradient_scale times the loss times the count of labels, or 1 for none.
  // With `wanted`, which is by parameter, it computes only those, and backward ends at the last of them.
  // `batch` is not empty.
  PassResult run(const TokenBatch& batch, double gradient_scale, const GradientSink<T>& sink,
                 const std::optional<PassNoise>& noise = std::nullopt, const std::vector<bool>& wanted = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::reference
