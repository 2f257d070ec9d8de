#include "reference/nn/attention.h"

#include <algorithm>
#include <cmath>

#include "reference/nn/softmax.h"

namespace lockstep::reference::nn {
namespace {

// Queries are taken this many at a time, so that the length x length matrix is never held.
constexpr int64_t kBlockQueries = 64;
// Less work than this, in multiplications, is not worth waking a thread for.
constexpr int64_t kThreadedWork = 1 << 20;

}  // namespace

// Some consecutive queries of one head of one sequence, and all keys that any of them sees.
template <typename T>
struct SelfAttention<T>::Block {
  int64_t first_query, query_count, query_column;
  int64_t first_key, key_count, key_column;
  int64_t head_dim;
  int64_t first_position;

  template <typename M>
  auto queries(M& matrix) const {
    return matrix.block(first_query, query_column, query_count, head_dim);
  }
  template <typename M>
  auto keys(M& matrix) const {
    return matrix.block(first_key, key_column, key_count, head_dim);
  }
  // The same in every sequence, so that sequences which start alike also err alike.
  uint64_t id() const { return (static_cast<uint64_t>(first_position) << 32) + query_column; }
};

template <typename T>
SelfAttention<T>::SelfAttention(Pass<T>& pass, const AttentionLayout& layout, const Rotation<T>& rotation)
    : pass_(pass),
      layout_(layout),
      rotation_(rotation),
      query_norm_(pass, layout.query_norm),
      key_norm_(pass, layout.key_norm),
      score_scale_(static_cast<T>(1 / std::sqrt(static_cast<double>(pass.spec.head_dim)))) {}

// q = rotate(norm(query(x))),  k = rotate(norm(key(x))),  v = value(x),  y = output(attend(q, k, v))
template <typename T>
Matrix<T> SelfAttention<T>::forward(Matrix<T> x) {
  x_ = std::move(x);
  q_ = linear(pass_, layout_.query, x_);
  k_ = linear(pass_, layout_.key, x_);
  v_ = linear(pass_, layout_.value, x_);
  if (layout_.query_norm != kAbsent) {
    q_ = query_norm_.forward(std::move(q_));
    k_ = key_norm_.forward(std::move(k_));
  }
  q_ = rotation_.forward(q_, pass_.round);
  k_ = rotation_.forward(k_, pass_.round);
  attend();
  return linear(pass_, layout_.output, o_);
}

template <typename T>
Matrix<T> SelfAttention<T>::backward(const Matrix<T>& dy) {
  Gradients d = attend_backward(linear_backward(pass_, layout_.output, o_, dy));
  d.q = rotation_.backward(d.q, pass_.round);
  d.k = rotation_.backward(d.k, pass_.round);
  if (layout_.query_norm != kAbsent) {
    d.q = query_norm_.backward(std::move(d.q));
    d.k = key_norm_.backward(std::move(d.k));
  }
  Matrix<T> dx = linear_backward(pass_, layout_.value, x_, d.v);
  dx = pass_.round(dx + linear_backward(pass_, layout_.key, x_, d.k));
  return pass_.round(dx + linear_backward(pass_, layout_.query, x_, d.q));
}

// Blocks that share keys are visited by one thread, in order.
template <typename T>
template <typename Visit>
void SelfAttention<T>::for_each_block(const Visit& visit) const {
  const ModelSpec& spec = pass_.spec;
  const int64_t length = pass_.batch.length;
  const int64_t group_size = spec.head_count / spec.kv_head_count;
  const int threads = q_.size() * length < kThreadedWork ? 1 : pass_.threads;
  for_each_task(q_.rows() / length * spec.kv_head_count, threads, [&](int64_t task) {
    const int64_t start = task / spec.kv_head_count * length;
    const int64_t kv_head = task % spec.kv_head_count;
    for (int64_t head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
      for (int64_t begin = 0; begin < length; begin += kBlockQueries) {
        const int64_t end = std::min(begin + kBlockQueries, length);
        const int64_t oldest = layout_.window == 0 ? 0 : std::max<int64_t>(0, begin + 1 - layout_.window);
        const bool all_keys = pass_.batch.blind_rows_average;
        visit(Block{start + begin, end - begin, head * spec.head_dim, all_keys ? start : start + oldest,
                    all_keys ? length : end - oldest, kv_head * spec.head_dim, spec.head_dim, begin});
      }
    }
  });
}

// s = q k' / sqrt(head_dim),  p_ij = exp(s_ij - log sum_j exp(s_ij)) for i - window < j <= i unless the batch
// hides j, and 0 elsewhere
template <typename T>
Matrix<T> SelfAttention<T>::probabilities(const Block& block, Rounding<T>& round) const {
  Matrix<T> s = round(times_transposed<T>(block.queries(q_), block.keys(k_)), block.head_dim);
  s *= score_scale_;
  s = round(std::move(s));
  const TokenBatch& batch = pass_.batch;
  std::vector<int64_t> blind;
  for (int64_t i = 0; i < s.rows(); ++i) {
    const int64_t end = block.first_query + i + 1 - block.first_key;
    const int64_t begin = layout_.window == 0 ? 0 : std::max<int64_t>(0, end - layout_.window);
    s.row(i).head(begin) = kMasked<T>;
    s.row(i).tail(s.cols() - end) = kMasked<T>;
    if (batch.mask.empty() && batch.documents.empty()) continue;
    int64_t seen = end - begin;
    for (int64_t j = begin; j < end; ++j) {
      if (!batch.hides(block.first_key + j, block.first_query + i)) continue;
      s(i, j) = kMasked<T>;
      --seen;
    }
    if (seen > 0) continue;
    s.row(i) = 0;
    if (!batch.blind_rows_average) blind.push_back(i);
  }
  Matrix<T> p = softmax(std::move(s), round).probabilities;
  for (const int64_t i : blind) p.row(i) = 0;
  return round(std::move(p));
}

// o = p v
template <typename T>
void SelfAttention<T>::attend() {
  forward_round_ = pass_.round.fork(0);
  o_.resize(q_.rows(), q_.cols());
  for_each_block([&](const Block& block) {
    Rounding<T> round = forward_round_.fork(block.id());
    block.queries(o_) = times<T>(probabilities(block, round), block.keys(v_));
  });
  o_ = pass_.round(std::move(o_), pass_.batch.length);
}

// dv = p' do,  dp = do v',  ds_ij = p_ij (dp_ij - do_i . o_i) / sqrt(head_dim),  dq = ds k,  dk = ds' q
template <typename T>
typename SelfAttention<T>::Gradients SelfAttention<T>::attend_backward(const Matrix<T>& d_o) {
  Gradients d{Matrix<T>(q_.rows(), q_.cols()), Matrix<T>::Zero(k_.rows(), k_.cols()),
              Matrix<T>::Zero(v_.rows(), v_.cols())};
  for_each_block([&](const Block& block) {
    Rounding<T> round_as_before = forward_round_.fork(block.id());
    const Matrix<T> p = probabilities(block, round_as_before);
    Rounding<T> round = pass_.round.fork(block.id());
    block.keys(d.v) += round(transposed_times<T>(p, block.queries(d_o)));
    Matrix<T> ds = round(times_transposed<T>(block.queries(d_o), block.keys(v_)), block.head_dim);
    for (int64_t i = 0; i < ds.rows(); ++i) {
      const T expected = (block.queries(d_o).row(i) * block.queries(o_).row(i)).sum();
      ds.row(i) = p.row(i) * (ds.row(i) - expected);
    }
    ds = round(round(std::move(ds)) * score_scale_);
    block.queries(d.q) = times<T>(ds, block.keys(k_));
    block.keys(d.k) += round(transposed_times<T>(ds, block.queries(q_)));
  });
  for (Matrix<T>* sum : {&d.q, &d.k, &d.v}) *sum = pass_.round(std::move(*sum), pass_.batch.length);
  return d;
}

template class SelfAttention<float>;
template class SelfAttention<double>;

}  // namespace lockstep::reference::nn
