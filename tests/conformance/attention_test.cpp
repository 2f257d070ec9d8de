// Attention, forward and backward, against the textbook formulas.
#include <fmt/core.h>

#include <algorithm>

#include "conformance/bench.h"

namespace lockstep::conformance {
namespace {

// Every score is lowered by `drop`, through the first column of the queries and keys.
Operand random_qkv(Bench& bench, const AttentionShape& shape, int64_t length, double spread, double drop) {
  Operand qkv = bench.random(bench.type, shape.batch * length * shape.qkv_width(), spread);
  if (drop == 0) return qkv;
  std::vector<double> values = bench.fetch(qkv).values();
  const double factor = std::sqrt(drop * std::sqrt(shape.head_dim));
  for (int64_t row = 0; row < qkv.count; row += shape.qkv_width()) {
    for (int64_t head = 0; head < shape.heads + shape.kv_heads; ++head)
      values[row + head * shape.head_dim] = head < shape.heads ? factor : -factor;
  }
  return bench.holding(bench.type, values);
}

class AttentionCheck {
 public:
  AttentionCheck(Bench& bench, const AttentionShape& shape, double spread, double drop)
      : bench_(bench),
        shape_(shape),
        qkv_(random_qkv(bench, shape, shape.length, spread, drop)),
        earlier_(random_qkv(bench, shape, shape.earlier_length, spread, drop)),
        d_out_(bench.random(shape.batch * shape.length * shape.heads * shape.head_dim)),
        out_(d_out_.count),
        log_sum_exp_(shape.batch * shape.heads * shape.length),
        d_qkv_(qkv_.count),
        d_earlier_(shape.batch * shape.earlier_length * 2 * shape.kv_heads * shape.head_dim) {}

  void run() {
    SCOPED_TRACE(
        fmt::format("batch {}, length {}, heads {} and {} of size {}, window {}, {} keys from {} earlier",
                    shape_.batch, shape_.length, shape_.heads, shape_.kv_heads, shape_.head_dim,
                    shape_.window, shape_.earlier_length, shape_.distance));
    const Operand out = bench_.poisoned(d_out_.count);
    const Operand log_sum_exp = bench_.poisoned(bench_.wide, std::ssize(log_sum_exp_));
    bench_.launch(Attention{qkv_, out, log_sum_exp, shape_, earlier_});
    const Span whole_out = is_causal() ? out : bench_.random(out.count);
    const Span whole_log_sum_exp = is_causal() ? log_sum_exp : with_other_stretches(log_sum_exp);
    const auto [d_qkv, d_earlier] = backward(whole_out, whole_log_sum_exp);
    const auto [d_qkv_again, d_earlier_again] = backward(whole_out, whole_log_sum_exp);
    stored_out_ = bench_.fetch(whole_out).values();
    stored_log_sum_exp_ = bench_.fetch(whole_log_sum_exp).values();
    for (int64_t sequence = 0; sequence < shape_.batch; ++sequence) {
      for (int64_t head = 0; head < shape_.heads; ++head) add_head(sequence, head);
    }
    bench_.expect("out", out, out_);
    bench_.expect("log_sum_exp", log_sum_exp, log_sum_exp_);
    bench_.expect("d_qkv", d_qkv, d_qkv_);
    bench_.expect("d_earlier", d_earlier, d_earlier_);
    EXPECT_TRUE(bench_.fetch(d_qkv_again).same_bits(bench_.fetch(d_qkv)) &&
                bench_.fetch(d_earlier_again).same_bits(bench_.fetch(d_earlier)))
        << "backward is not deterministic";
  }

 private:
  bool is_causal() const { return shape_.earlier_length == 0; }

  Operand with_other_stretches(const Span& log_sum_exp) {
    std::vector<double> values = bench_.fetch(log_sum_exp).values();
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = (std::isinf(values[i]) ? -1 : values[i]) + 0.4 * static_cast<double>(i % 5);
    return bench_.holding(bench_.wide, values);
  }

  // Returns d_qkv, with zeros in the columns that are undefined, and d_earlier.
  std::pair<Span, Span> backward(const Span& out, const Span& log_sum_exp) {
    const Span d_qkv = bench_.poisoned(qkv_.count);
    const Span d_earlier = bench_.poisoned(std::ssize(d_earlier_));
    bench_.launch(AttentionBackward{qkv_, out, log_sum_exp, d_out_, d_qkv, shape_, earlier_, d_earlier});
    if (is_causal()) return {d_qkv, d_earlier};
    const Span d_queries = bench_.holding(bench_.type, std::vector<double>(qkv_.count));
    bench_.launch(
        CopyColumns{d_qkv, d_queries, shape_.batch * shape_.length, {0, 0, shape_.heads * shape_.head_dim}});
    return {d_queries, d_earlier};
  }

  Approx dot(const Approx* a, const Approx* b) const {
    Approx sum;
    for (int64_t i = 0; i < shape_.head_dim; ++i) sum += a[i] * b[i];
    return sum;
  }

  void add_scaled(Approx* sum, Approx factor, const Approx* term) const {
    for (int64_t i = 0; i < shape_.head_dim; ++i) sum[i] += factor * term[i];
  }

  // p = softmax(q·k / √d), out = Σ p·v, and ds = p·(d_out·v − d_out·out), with `out` as backward was given
  // it.
  void add_head(int64_t sequence, int64_t head) {
    const int64_t d = shape_.head_dim;
    const int64_t length = shape_.length;
    const int64_t keys = shape_.key_length();
    const int64_t kv_head = head / (shape_.heads / shape_.kv_heads);
    const int64_t to_value = shape_.kv_heads * d;
    const auto key_of = [&](int64_t key) {
      return &(is_causal() ? qkv_ : earlier_)
                  .values[(sequence * keys + key) * shape_.qkv_width() + (shape_.heads + kv_head) * d];
    };
    const Approx scale = 1 / sqrt(Approx(static_cast<double>(d)));
    Values d_keys(keys * d);
    Values d_values(keys * d);
    Values scores(keys);
    for (int64_t query = 0; query < length; ++query) {
      const int64_t position = shape_.distance + query;
      const int64_t first = shape_.window == 0 ? 0 : std::max<int64_t>(0, position - shape_.window + 1);
      const int64_t end = std::min(position + 1, keys);
      const int64_t row = ((sequence * length + query) * shape_.heads + head) * d;
      const int64_t own = (sequence * length + query) * shape_.qkv_width() + head * d;
      const int64_t statistic = (sequence * shape_.heads + head) * length + query;
      double largest = -HUGE_VAL;
      for (int64_t key = first; key < end; ++key) {
        scores[key] = dot(&qkv_.values[own], key_of(key)) * scale;
        largest = std::max(largest, scores[key].value);
      }
      Approx total;
      for (int64_t key = first; key < end; ++key) total += exp(scores[key] - largest);
      const Approx log_total = log_sum_exp_[statistic] = first < end ? log(total) + largest : -HUGE_VAL;
      const Approx whole_log_total = is_causal() ? log_total : stored_log_sum_exp_[statistic];
      Approx mean;
      for (int64_t i = row; i < row + d; ++i) mean += d_out_[i] * stored_out_[i];
      for (int64_t key = first; key < end; ++key) {
        const Approx* value = key_of(key) + to_value;
        add_scaled(&out_[row], bench_.narrowed(exp(scores[key] - log_total)), value);
        const Approx p = bench_.narrowed(exp(scores[key] - whole_log_total));
        const Approx d_score = bench_.narrowed(p * (dot(&d_out_.values[row], value) - mean) * scale);
        add_scaled(&d_qkv_[own], d_score, key_of(key));
        add_scaled(&d_keys[key * d], d_score, &qkv_.values[own]);
        add_scaled(&d_values[key * d], p, &d_out_.values[row]);
      }
    }
    Values& d_kv = is_causal() ? d_qkv_ : d_earlier_;
    const int64_t first_key = is_causal() ? shape_.heads * d : 0;
    for (int64_t i = 0; i < keys * d; ++i) {
      const int64_t index =
          (sequence * keys + i / d) * (first_key + 2 * to_value) + first_key + kv_head * d + i % d;
      d_kv[index] += bench_.narrowed(d_keys[i]);
      d_kv[index + to_value] += bench_.narrowed(d_values[i]);
    }
  }

  Bench& bench_;
  AttentionShape shape_;
  Operand qkv_;
  Operand earlier_;
  Operand d_out_;
  std::vector<double> stored_out_;
  std::vector<double> stored_log_sum_exp_;
  Values out_;
  Values log_sum_exp_;
  Values d_qkv_;
  Values d_earlier_;
};

class AttentionTest : public DeviceTest {
 protected:
  // Shapes are batch, length, heads, key heads, head size, window, and an earlier stretch's length and
  // distance.
  void check(std::initializer_list<AttentionShape> shapes, double spread = 1, double drop = 0) const {
    on_benches([&](Bench& bench) {
      for (const AttentionShape& shape : shapes) AttentionCheck(bench, shape, spread, drop).run();
    });
  }
};

TEST_P(AttentionTest, EmptyAndTiny) {
  check({{0, 4, 2, 1, 8}, {2, 0, 2, 1, 8}, {2, 70, 0, 0, 8}, {1, 1, 1, 1, 2}, {2, 2, 1, 1, 8}});
}

TEST_P(AttentionTest, GroupedQueries) { check({{2, 9, 6, 2, 8}, {1, 7, 3, 1, 6}, {2, 65, 4, 2, 8}}); }

TEST_P(AttentionTest, OddHeadSizes) { check({{1, 13, 2, 2, 10}, {1, 35, 1, 1, 70}, {1, 5, 2, 1, 264}}); }

TEST_P(AttentionTest, Windows) {
  check({{2, 9, 2, 1, 8, 1},
         {1, 9, 2, 1, 8, 4},
         {1, 9, 1, 1, 8, 50},
         {1, 140, 1, 1, 8, 64},
         {1, 197, 1, 1, 4, 3}});
}

TEST_P(AttentionTest, ManyTiles) { check({{1, 401, 1, 1, 2}}); }

// These are large enough for a CPU to multiply them in bf16, and the last tiles have odd sizes.
TEST_P(AttentionTest, RaggedTilesOfWiderHeads) {
  check({{1, 101, 2, 1, 24}, {1, 97, 1, 1, 10, 350, 387, 387}});
}

TEST_P(AttentionTest, ScoresWhoseExponentialsOverflow) { check({{1, 70, 2, 1, 8}}, 6); }

TEST_P(AttentionTest, EmptyAndTinyEarlierStretches) {
  check({{0, 4, 2, 1, 8, 0, 4, 4},
         {2, 0, 2, 1, 8, 0, 3, 3},
         {2, 4, 0, 0, 8, 0, 4, 4},
         {1, 1, 1, 1, 2, 0, 1, 1}});
}

TEST_P(AttentionTest, EarlierStretchesOfOtherLengths) {
  check({{2, 5, 6, 2, 6, 0, 9, 18},
         {1, 35, 1, 1, 70, 0, 3, 3},
         {1, 3, 2, 1, 4, 0, 401, 401},
         {2, 65, 4, 2, 8, 0, 128, 128}});
  check({{1, 64, 1, 1, 8, 0, 128, 128}}, 6);
}

// In turn, the window hides all from every query, all from most queries (twice), one key from the last, and
// nothing.
TEST_P(AttentionTest, WindowsOverAnEarlierStretch) {
  check({{2, 5, 2, 1, 8, 3, 4, 8},
         {2, 9, 2, 1, 8, 4, 9, 9},
         {1, 140, 1, 1, 8, 75, 101, 101},
         {1, 64, 1, 1, 8, 191, 128, 128},
         {1, 64, 1, 1, 8, 192, 128, 128}});
}

// A kernel that scores the padding of a tile as 0 overflows here.
TEST_P(AttentionTest, ScoresFarBelowZero) {
  check({{1, 64, 1, 1, 8}, {1, 70, 1, 1, 8, 0, 64, 64}, {1, 70, 1, 1, 8, 0, 128, 128}}, 1, /*drop=*/120);
}

TEST_P(AttentionTest, SizesOfRealModels) {
  SKIP_WITHOUT_HUGE_TESTS();
  check({{1, 1024, 2, 1, 64},
         {2, 256, 4, 2, 128},
         {1, 333, 7, 1, 64},
         {1, 1024, 2, 2, 128, 200},
         {1, 128, 2, 1, 256},
         {2, 512, 4, 2, 128, 0, 512, 1024},
         {1, 333, 7, 1, 64, 0, 1024, 1024}});
}

ON_EVERY_BACKEND(AttentionTest);

}  // namespace
}  // namespace lockstep::conformance
