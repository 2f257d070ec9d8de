// One tensor of optimizer state, through one update.
#pragma once

#include <memory>
#include <optional>

#include "oracles/update/gauge.h"
#include "reference/optimizer.h"

namespace lockstep::oracles::update {

// out = keep * state + take * x, computed in `arithmetic` and rounded to `stored` at each operation. Where
// `averages_out`, those roundings count mostly as independent noise. `out` may be `state`.
struct NoisyRecurrence {
  NoisyRecurrence(reference::Recurrence exact, DType arithmetic_type, DType stored_type, bool averaging);

  void operator()(int count, const Tile& state, const Tile& x, Tile& out) const;

  reference::Recurrence recurrence;
  Rounding arithmetic;
  Rounding stored;
  double beta_error;  // A kernel rounds beta, and 1 - beta magnifies that.
  bool averages_out;
};

class Moment {
 public:
  // The old state is `before` if that is recorded, else `carried`, else zero.
  Moment(const NoisyRecurrence& recurrence, int64_t count, std::optional<Tensor> before,
         std::shared_ptr<const Estimates> carried, std::optional<Tensor> after);

  // The same moment with no recorded result, going on from `state` if that is not null.
  Moment unobserved(const std::shared_ptr<const Estimates>& state) const {
    return {recurrence_, count_, state ? std::nullopt : before_, state ? state : carried_, std::nullopt};
  }

  // Overwrites `out` with the new state. Where the record holds that within its bound, `out` is the recorded
  // value, so that the uncertainty of `x` does not blunt what is judged next. With `moves`, the other
  // elements must keep their values.
  void advance(const Range& range, const Tile& x, Tile& out, const Mask* moves = nullptr);

  // Empty if the new state is not recorded.
  std::optional<Comparison> comparison(std::string_view quantity, bool all_fp64) const;
  // Null if it is.
  std::shared_ptr<const Estimates> carried() const { return next_; }

  bool uses_record() const { return before_ || after_; }
  bool starts_at_zero() const { return !before_ && !carried_; }
  bool is_observed() const { return after_.has_value(); }
  const NoisyRecurrence& recurrence() const { return recurrence_; }

 private:
  NoisyRecurrence recurrence_;
  int64_t count_;
  std::optional<Tensor> before_;
  std::shared_ptr<const Estimates> carried_;
  std::optional<Tensor> after_;
  std::shared_ptr<Estimates> next_;
  Gauge gauge_;
};

// The factors 1 / (1 - beta^t) of Adam's moments.
struct BiasCorrection {
  BiasCorrection() = default;
  BiasCorrection(const ParameterGroup& rule, int64_t t, DType arithmetic);

  double first_scale = 1;
  double second_scale = 1;
  double error = 0;  // What their rounding does to the direction, relatively.
};

// Adam's direction from its new moments.
class NoisyAdam {
 public:
  // `from_zero` says that both moments are averages of the same gradients, which limits their quotient.
  NoisyAdam(const ParameterGroup& rule, int64_t t, DType arithmetic, const Rounding& state, bool from_zero);

  // `gradient` is what both moments were advanced by, or null if either was then taken from the record.
  void operator()(int count, const Tile* gradient, const Tile& m, const Tile& v, Tile& out) const;

  // Tightens `direction` for moments that start at 0. It is then a function of the gradient alone, and nearly
  // its sign.
  void sharpen_first(int count, const Tile& gradient, const NoisyRecurrence& m, const NoisyRecurrence& v,
                     Tile& direction) const;

 private:
  // Without kNoisy, the moments have no variance, as when both were taken from the record.
  template <bool kCorrelated, bool kNoisy>
  void propagate(int count, const Tile& gradient, const Tile& m, const Tile& v, Tile& out) const;

  reference::AdamDirection exact_;
  double first_take_;
  double second_take_;
  double shared_ = 0;  // The relative error of the bias corrections and of the arithmetic.
  double underflow_;
  double largest_ = kInfinity;
};

void square_tile(int count, const Tile& x, Tile& out);

}  // namespace lockstep::oracles::update
