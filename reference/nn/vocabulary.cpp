#include "reference/nn/vocabulary.h"

#include <algorithm>
#include <map>

#include "reference/nn/adapter.h"
#include "reference/nn/softmax.h"

namespace lockstep::reference::nn {

// x_t = E[id_t]
template <typename T>
Matrix<T> Vocabulary<T>::embed() {
  return pass_.weights.rows(layout_.embedding, batch_.ids);
}

template <typename T>
Matrix<T> Vocabulary<T>::last_logits(const Matrix<T>& hidden) {
  Matrix<T> h(hidden.rows() / batch_.length, hidden.cols());
  for (int64_t i = 0; i < h.rows(); ++i) h.row(i) = hidden.row((i + 1) * batch_.length - 1);
  Matrix<T> z =
      pass_.round(times_transposed<T>(h, *pass_.weights.get(layout_.head), pass_.threads), h.cols());
  return Adapter<T>(pass_, layout_.head_adapter).forward(h, std::move(z), pass_.round);
}

// z = h W',  loss_t = log sum_v exp(z_tv) - z_t[label],  dz = scale (softmax(z) - one_hot(label)),
// dW = dz' h,  dh = dz W
template <typename T>
Matrix<T> Vocabulary<T>::loss_and_backward(const Matrix<T>& hidden, double scale, Rounding<T>& forward_round,
                                           std::vector<double>& losses) {
  const auto w = pass_.weights.get(layout_.head);
  const std::vector<int64_t> rows = batch_.labelled_rows();
  const int64_t rows_at_once = std::max<int64_t>(1, logit_budget_bytes_ / (w->rows() * int64_t{sizeof(T)}));
  Matrix<T> d_hidden = Matrix<T>::Zero(hidden.rows(), hidden.cols());
  Adapter<T> adapter(pass_, layout_.head_adapter);
  const bool forward_only = pass_.done();
  if (rows.empty() && !forward_only) d_head_.setZero(w->rows(), w->cols());
  for (int64_t done = 0; done < std::ssize(rows); done += rows_at_once) {
    const int64_t count = std::min(rows_at_once, std::ssize(rows) - done);
    const auto label = [&](int64_t i) { return batch_.labels[rows[done + i] + 1]; };
    Matrix<T> h(count, hidden.cols());
    for (int64_t i = 0; i < count; ++i) h.row(i) = hidden.row(rows[done + i]);

    Matrix<T> z = forward_round(times_transposed<T>(h, *w, pass_.threads), h.cols());
    z = adapter.forward(h, std::move(z), forward_round);
    for (int64_t i = 0; i < count; ++i) losses.push_back(-z(i, label(i)));
    Softmax<T> soft = softmax(std::move(z), forward_round);
    for (int64_t i = 0; i < count; ++i) {
      losses[done + i] += soft.log_sum(i);
      soft.probabilities(i, label(i)) -= 1;
    }

    if (forward_only) continue;
    soft.probabilities *= static_cast<T>(scale);
    const Matrix<T> dz = pass_.round(std::move(soft.probabilities));
    if (pass_.awaited[layout_.head]) {
      pass_.count_tokens(layout_.head, dz, &h);
      Matrix<T> dw = transposed_times<T>(dz, h, pass_.threads);
      if (done > 0) dw += d_head_;
      d_head_ = pass_.round(std::move(dw), count);
    }
    const Matrix<T> dh = adapter.backward(h, dz, pass_.round(times<T>(dz, *w, pass_.threads), w->rows()));
    for (int64_t i = 0; i < count; ++i) d_hidden.row(rows[done + i]) = dh.row(i);
  }
  adapter.deliver();
  if (layout_.head != layout_.embedding) pass_.deliver(layout_.head, std::exchange(d_head_, {}));
  return d_hidden;
}

// dE[v] = the sum of dx_t over all t with id_t = v, except for the padding token; plus dW if the head is tied
template <typename T>
void Vocabulary<T>::embed_backward(const Matrix<T>& dx) {
  if (!pass_.awaited[layout_.embedding]) return;
  pass_.count_tokens(layout_.embedding, dx);
  std::map<int64_t, Matrix<T>> sums;
  for (int64_t t = 0; t < dx.rows(); ++t) {
    if (batch_.ids[t] == pass_.spec.pad_token_id) continue;
    const auto [entry, first] = sums.try_emplace(batch_.ids[t], dx.row(t));
    // PyTorch's CPU kernel adds in the gradient's own type.
    if (!first) entry->second = pass_.round(entry->second + dx.row(t));
  }
  Matrix<T> d_table = std::move(d_head_);
  if (layout_.head != layout_.embedding) d_table.setZero(pass_.spec.vocab_size, dx.cols());
  for (const auto& [id, sum] : sums) d_table.row(id) += sum.row(0);
  pass_.deliver(layout_.embedding, pass_.round(std::move(d_table)));
}

template class Vocabulary<float>;
template class Vocabulary<double>;

}  // namespace lockstep::reference::nn
