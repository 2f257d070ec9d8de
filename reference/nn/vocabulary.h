// The two ends of the model: the embedding, and the head with its loss. They may share one weight.
#pragma once

#include <vector>

#include "reference/nn/pass.h"

namespace lockstep::reference::nn {

template <typename T>
class Vocabulary {
 public:
  Vocabulary(Pass<T>& pass, const Layout& layout, int64_t logit_budget_bytes)
      : pass_(pass), layout_(layout), batch_(pass.batch), logit_budget_bytes_(logit_budget_bytes) {}

  Matrix<T> embed();

  // The logits at each sequence's last position.
  Matrix<T> last_logits(const Matrix<T>& hidden);

  // Appends each labelled row's loss to `losses`, and returns the gradient of `scale` times their sum with
  // respect to `hidden`. Forward and backward are one function so that only some rows' logits exist at a
  // time.
  Matrix<T> loss_and_backward(const Matrix<T>& hidden, double scale, Rounding<T>& forward_round,
                              std::vector<double>& losses);

  void embed_backward(const Matrix<T>& dx);

 private:
  Pass<T>& pass_;
  const Layout& layout_;
  const TokenBatch& batch_;
  int64_t logit_budget_bytes_;
  Matrix<T> d_head_;  // A tied head's gradient waits here for the embedding's.
};

}  // namespace lockstep::reference::nn
