// Causal attention over tiles of the score matrix, one query head of one sequence at a time.
#include <cmath>
#include <utility>

#include "engine/kernels/cpu_kernels.h"
#include "engine/kernels/gemm.h"
#include "engine/kernels/softmax.h"
#include "engine/kernels/tiles.h"

namespace lockstep::engine::cpu {
namespace {

// Two tiles of scores fit a core's second-level cache.
constexpr int64_t kQueryTile = 96;
constexpr int64_t kKeyTile = 384;

// Queries [query, query + queries) against keys [key, key + keys).
struct ScoreTile {
  int64_t query;
  int64_t queries;
  int64_t key;
  int64_t keys;
};

// Calls body(ScoreTile) for each tile that holds a visible score.
template <typename Body>
void for_score_tiles(const AttentionShape& shape, Body&& body) {
  for (int64_t query = 0; query < shape.length; query += kQueryTile) {
    const int64_t end = std::min(query + kQueryTile, shape.length);
    const int64_t key_end = end_of_visible_keys(shape, end - 1);
    for (int64_t key = first_visible_key(shape, query); key < key_end; key += kKeyTile) {
      body(ScoreTile{query, end - query, key, std::min(kKeyTile, key_end - key)});
    }
  }
}

// Zeroes the scores that the tile's row may not see, and returns the others.
template <typename Real>
std::span<Real> mask_row(const AttentionShape& shape, const ScoreTile& tile, int64_t row, Real* scores) {
  const int64_t query = tile.query + row;
  const int64_t begin = std::clamp<int64_t>(first_visible_key(shape, query) - tile.key, 0, tile.keys);
  const int64_t end = std::clamp<int64_t>(end_of_visible_keys(shape, query) - tile.key, begin, tile.keys);
  Real* first = scores + row * tile.keys;
  std::fill(first, first + begin, Real{0});
  std::fill(first + end, first + tile.keys, Real{0});
  return {first + begin, first + end};
}

int64_t tile_size(const AttentionShape& shape) {
  return std::min(kQueryTile, shape.length) * std::min(kKeyTile, shape.key_length());
}

// Calls body(Real{}, Factor{}) with the type of sums, and the type in which matrices are multiplied.
template <typename Body>
void with_types(const AttentionShape& shape, DType dtype, Body&& body) {
  if (multiplies_as_bf16(dtype, tile_size(shape) * shape.head_dim)) return body(float{}, uint16_t{});
  with_wide_type(dtype, [&](auto real) { body(real, real); });
}

// A tile of weights, which are worked out in Real and then multiplied as Factor.
template <typename Real, typename Factor>
struct Weights {
  void finish_row(const ScoreTile& tile, int64_t row) const {
    if constexpr (!std::is_same_v<Real, Factor>)
      convert(wide + row * tile.keys, DType::kF32, factors + row * tile.keys, DType::kBF16, tile.keys);
  }

  Real* wide;
  Factor* factors;
};

// One head of one sequence, as dense [length, head_dim] matrices.
template <typename Real, typename Factor>
class Head {
 public:
  // There is room for `roles` matrices and tiles of each type, counting `q`, and two values for each query.
  Head(const AttentionShape& shape, const Read& qkv, const Read& earlier, int64_t task, int roles)
      : shape_(shape), sequence_(task / shape.heads), head_(task % shape.heads) {
    thread_local Scratch<Real> scratch;
    thread_local Scratch<Factor> factor_scratch;
    const int64_t room = roles * (matrix_size() + tile_size(shape));
    free_ = scratch.get(room + 2 * shape.length);
    free_factors_ = factor_scratch.get(room + 2 * key_matrix_size());
    const int64_t kv_head = head_ / (shape.heads / shape.kv_heads);
    const Read& keys = shape.earlier_length > 0 ? earlier : qkv;
    q = gather(qkv, shape.length, shape.qkv_width(), head_);
    k = gather(keys, shape.key_length(), shape.qkv_width(), shape.heads + kv_head);
    v = gather(keys, shape.key_length(), shape.qkv_width(), shape.heads + shape.kv_heads + kv_head);
  }

  Real scale() const { return 1 / std::sqrt(Real(shape_.head_dim)); }
  int64_t matrix_size() const { return shape_.length * shape_.head_dim; }
  int64_t key_matrix_size() const { return shape_.key_length() * shape_.head_dim; }
  Real* take(int64_t count) { return std::exchange(free_, free_ + count); }
  Real* take_filled(int64_t count, Real value) { return std::fill_n(take(count), count, value) - count; }
  Weights<Real, Factor> take_weights() {
    Real* wide = take(tile_size(shape_));
    if constexpr (std::is_same_v<Real, Factor>) {
      return {wide, wide};
    } else {
      return {wide, take_factors(tile_size(shape_))};
    }
  }

  // This head's columns of a matrix with one row per token.
  const Factor* gather(const Read& from) {
    return gather(from, shape_.length, shape_.heads * shape_.head_dim, head_);
  }
  const Real* row_of(const Read& from, int64_t token, Real* spare) const {
    const int64_t row_width = shape_.heads * shape_.head_dim;
    const int64_t first = offset(shape_.length, token, row_width, head_);
    prefetch_after(from, first, row_width);
    return view(from, first, shape_.head_dim, spare);
  }
  void scatter(const Real* from, const Write& to, int64_t row_width) const {
    for (int64_t t = 0; t < shape_.length; ++t) {
      prefetch_after(to, offset(shape_.length, t, row_width, head_), row_width);
      store(from + t * shape_.head_dim, to, offset(shape_.length, t, row_width, head_), shape_.head_dim);
    }
  }

  // scores = rows of `by_query` · rows of `by_key`
  void pair(const ScoreTile& tile, const Factor* by_query, const Factor* by_key, Real* scores) const {
    const int64_t d = shape_.head_dim;
    gemm({tile.queries, tile.keys, d}, {by_query + tile.query * d, d}, {by_key + tile.key * d, d, true},
         scores, tile.keys, false);
  }
  // by_query += scores · by_key
  void add_to_queries(const ScoreTile& tile, const Factor* scores, const Factor* by_key,
                      Real* by_query) const {
    const int64_t d = shape_.head_dim;
    gemm({tile.queries, d, tile.keys}, {scores, tile.keys}, {by_key + tile.key * d, d},
         by_query + tile.query * d, d, true);
  }
  // by_key += scoresᵀ · by_query
  void add_to_keys(const ScoreTile& tile, const Factor* scores, const Factor* by_query, Real* by_key) const {
    const int64_t d = shape_.head_dim;
    gemm({tile.keys, d, tile.queries}, {scores, tile.keys, true}, {by_query + tile.query * d, d},
         by_key + tile.key * d, d, true);
  }

  const Factor* q;
  const Factor* k;
  const Factor* v;

 private:
  int64_t offset(int64_t length, int64_t token, int64_t row_width, int64_t head) const {
    return (sequence_ * length + token) * row_width + head * shape_.head_dim;
  }

  // A head's rows lie too far apart for the processor to fetch them ahead by itself.
  template <bool Writes>
  void prefetch_after(const Access<Writes>& matrix, int64_t first, int64_t row_width) const {
    constexpr int64_t kRowsAhead = 16;
    const int64_t ahead = first + kRowsAhead * row_width;
    if (ahead >= matrix.count) return;
    for (auto* line = matrix.at(ahead); line < matrix.at(ahead + shape_.head_dim); line += kCacheLine)
      __builtin_prefetch(line);
  }

  Factor* take_factors(int64_t count) { return std::exchange(free_factors_, free_factors_ + count); }

  const Factor* gather(const Read& from, int64_t length, int64_t row_width, int64_t head) {
    const DType type = std::is_same_v<Real, Factor> ? dtype_of<Real>() : DType::kBF16;
    const int64_t d = shape_.head_dim;
    Factor* to = take_factors(length * d);
    for (int64_t t = 0; t < length; ++t) {
      prefetch_after(from, offset(length, t, row_width, head), row_width);
      convert(from.at(offset(length, t, row_width, head)), from.dtype, to + t * d, type, d);
    }
    return to;
  }

  const AttentionShape& shape_;
  int64_t sequence_;
  int64_t head_;
  Real* free_;
  Factor* free_factors_;
};

// Online softmax: each query keeps its largest score so far, and the sum and output relative to it.
template <typename Real, typename Factor>
void forward_head(const Attention& op, int64_t task) {
  const AttentionShape& shape = op.shape;
  const int64_t d = shape.head_dim;
  Head<Real, Factor> head(shape, op.qkv, op.earlier, task, 1);
  Real* out = head.take_filled(head.matrix_size(), 0);
  Real* largest = head.take_filled(shape.length, std::numeric_limits<Real>::lowest());
  Real* sum = head.take_filled(shape.length, 0);
  const Weights<Real, Factor> weights = head.take_weights();
  const Real scale = head.scale();
  for_score_tiles(shape, [&](const ScoreTile& tile) {
    head.pair(tile, head.q, head.k, weights.wide);
    for (int64_t row = 0; row < tile.queries; ++row) {
      const std::span<Real> visible = mask_row(shape, tile, row, weights.wide);
      scale_by(visible.data(), scale, std::ssize(visible));
      const int64_t query = tile.query + row;
      const Real shift = std::max(largest[query], row_max(visible.data(), std::ssize(visible)));
      if (sum[query] != 0 && shift != largest[query]) {
        const Real decay = exp_negative(largest[query] - shift);
        sum[query] *= decay;
        scale_by(out + query * d, decay, d);
      }
      largest[query] = shift;
      sum[query] += exp_and_sum(visible.data(), std::ssize(visible), shift);
      weights.finish_row(tile, row);
    }
    head.add_to_queries(tile, weights.factors, head.v, out);
  });
  for (int64_t query = 0; query < shape.length; ++query) {
    if (sum[query] != 0) scale_by(out + query * d, 1 / sum[query], d);
    largest[query] += std::log(sum[query]);
  }
  head.scatter(out, op.out, shape.heads * d);
  store(largest, op.log_sum_exp, task * shape.length, shape.length);
}

// Writes the query's gradient, and this head's share of the key's and value's to d_kv[2, keys, head_dim].
template <typename Real, typename Factor>
void backward_head(const AttentionBackward& op, int64_t task, Real* d_kv) {
  const AttentionShape& shape = op.shape;
  const int64_t d = shape.head_dim;
  Head<Real, Factor> head(shape, op.qkv, op.earlier, task, 2);
  const Factor* d_out = head.gather(op.d_out);
  Real* d_q = head.take_filled(head.matrix_size(), 0);
  Real* d_k = d_kv;
  Real* d_v = d_kv + head.key_matrix_size();
  std::fill_n(d_kv, 2 * head.key_matrix_size(), Real{0});
  const auto* log_sum_exp = reinterpret_cast<const Real*>(op.log_sum_exp.at(task * shape.length));
  Real* mean_d_weight = head.take(shape.length);  // Σₖ pₖ · dpₖ, which equals d_out · out.
  Real* spare = row_scratch<Real>(2 * d);
  for (int64_t t = 0; t < shape.length; ++t)
    mean_d_weight[t] = dot(head.row_of(op.d_out, t, spare), head.row_of(op.out, t, spare + d), d);
  const Weights<Real, Factor> weights = head.take_weights();
  const Weights<Real, Factor> d_scores = head.take_weights();
  const Real scale = head.scale();
  for_score_tiles(shape, [&](const ScoreTile& tile) {
    head.pair(tile, head.q, head.k, weights.wide);
    head.pair(tile, d_out, head.v, d_scores.wide);
    for (int64_t row = 0; row < tile.queries; ++row) {
      const std::span<Real> p = mask_row(shape, tile, row, weights.wide);
      Real* d_p = mask_row(shape, tile, row, d_scores.wide).data();
      const int64_t count = std::ssize(p);
      scale_by(p.data(), scale, count);
      const Real shift = log_sum_exp[tile.query + row];
      const Real mean = mean_d_weight[tile.query + row];
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        p[i] = exp_negative(p[i] - shift);
        d_p[i] = p[i] * (d_p[i] - mean) * scale;
      }
      weights.finish_row(tile, row);
      d_scores.finish_row(tile, row);
    }
    head.add_to_keys(tile, weights.factors, d_out, d_v);
    head.add_to_keys(tile, d_scores.factors, head.q, d_k);
    head.add_to_queries(tile, d_scores.factors, head.k, d_q);
  });
  head.scatter(d_q, op.d_qkv, shape.qkv_width());
}

int64_t work_of(const AttentionShape& shape) {
  return shape.batch * shape.heads * shape.length * shape.key_length() * shape.head_dim / 8;
}

}  // namespace

void execute(const Attention& op) {
  with_types(op.shape, op.qkv.dtype, [&]<typename Real, typename Factor>(Real, Factor) {
    parallel_for(op.shape.batch * op.shape.heads, work_of(op.shape),
                 [&](int64_t task) { forward_head<Real, Factor>(op, task); });
  });
}

void execute(const MergeAttention& op) {
  const AttentionShape& shape = op.shape;
  const int64_t d = shape.head_dim;
  for_rows(op.sum, op.log_sum_exp.count, d, [&]<typename Real>(int64_t index, Real* spare) {
    const int64_t head = index % shape.heads;
    const int64_t token = index / shape.heads;
    const int64_t query = (token / shape.length * shape.heads + head) * shape.length + token % shape.length;
    Real share = 0;
    Real part_share = 0;
    merge_shares(elements<Real>(op.log_sum_exp)[query], elements<Real>(op.part_log_sum_exp)[query], share,
                 part_share);
    Real* sum = elements<Real>(op.sum) + index * d;
    const Real* part = view(op.part, index * d, d, spare);
    for (int64_t i = 0; i < d; ++i) sum[i] = share * sum[i] + part_share * part[i];
  });
}

void execute(const AttentionBackward& op) {
  const AttentionShape& shape = op.shape;
  if (shape.heads == 0) return;
  const int64_t d = shape.head_dim;
  const int64_t keys = shape.key_length();
  const int64_t share_size = 2 * keys * d;
  const int64_t group = shape.heads / shape.kv_heads;
  const Write& d_kv = shape.earlier_length > 0 ? op.d_earlier : op.d_qkv;
  const int64_t first_column = shape.earlier_length > 0 ? 0 : shape.heads * d;
  with_types(op.shape, op.qkv.dtype, [&]<typename Real, typename Factor>(Real, Factor) {
    thread_local Scratch<Real> scratch;
    Real* shares = scratch.get(shape.batch * shape.heads * share_size);
    parallel_for(shape.batch * shape.heads, work_of(shape),
                 [&](int64_t task) { backward_head<Real, Factor>(op, task, shares + task * share_size); });
    parallel_for(shape.batch * shape.kv_heads, op.d_qkv.count, [&](int64_t task) {
      Real* sum = shares + task * group * share_size;
      for (int64_t member = 1; member < group; ++member) add_to(sum, sum + member * share_size, share_size);
      for (int64_t t = 0; t < keys; ++t) {
        const int64_t row = (task / shape.kv_heads * keys + t) * (first_column + 2 * shape.kv_heads * d);
        const int64_t key = row + first_column + task % shape.kv_heads * d;
        store(sum + t * d, d_kv, key, d);
        store(sum + (keys + t) * d, d_kv, key + shape.kv_heads * d, d);
      }
    });
  });
}

}  // namespace lockstep::engine::cpu
