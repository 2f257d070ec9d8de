#include "oracles/model_oracle.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "oracles/causes.h"
#include "oracles/model_bound.h"
#include "oracles/model_comparer.h"
#include "oracles/model_digest.h"
#include "oracles/model_inputs.h"
#include "oracles/model_mistakes.h"

namespace lockstep::oracles {
namespace {

bool fails(const ModelComparison& comparison) { return !(comparison.error <= comparison.bound); }

int64_t failure_count(const ModelResult& result) {
  return result.doubts + std::count_if(result.comparisons.begin(), result.comparisons.end(), fails);
}

// fp32 arithmetic in forward moves every loss and nearly every gradient. A fault in a few tensors does not.
bool looks_like_fp32(const ModelResult& result) {
  constexpr double kFinerThanFp32 = 0x1p-40;
  int64_t informative = 0;
  for (const ModelComparison& comparison : result.comparisons) {
    if (comparison.bound == 0) continue;
    if (comparison.quantity == "loss" && comparison.error < kFinerThanFp32) return false;
    // A loss that was recorded in fp32 passes either way.
    if (comparison.quantity != "loss" || fails(comparison)) ++informative;
  }
  return 2 * failure_count(result) > informative;
}

struct Allowance {
  ModelPrecision precision;
  std::string description;
};

// The ways in which transformers falls short of the types asked for that might explain the failures.
std::vector<Allowance> find_allowances(const RunHeader& header, const ModelResult& strict) {
  const Types& types = header.recipe.types;
  if (types.compute == DType::kF64 && !header.types_stated && looks_like_fp32(strict)) {
    ModelPrecision precision{types};
    precision.types.compute = DType::kF32;
    return {{precision,
             "losses and gradients are held to fp32, not fp64: transformers computes norms, rotary tables "
             "and the loss in fp32 whatever the model's type"}};
  }
  if (size_bytes(types.compute) != 2) return {};
  const std::string rotary = fmt::format(
      "the rotary frequencies were rounded to {}, as casting a whole transformers model does; keep its "
      "inv_freq buffer in fp32",
      name_of(types.compute));
  const ModelSpec& model = header.model.value();
  if (!model.has_experts() || model.experts.balancing_weight == 0) return {{{types, types.compute}, rotary}};
  const std::string balancing = fmt::format(
      "the balancing loss may take its own softmax in {} and count its own choices, as in transformers",
      name_of(types.compute));
  return {{{types, DType::kF64, true}, balancing},
          {{types, types.compute, true}, balancing + ", and " + rotary}};
}

// Each micro-batch's share of all weights must be its share of all labels.
void compare_loss_weights(const ModelInputs& inputs, std::vector<ModelComparison>& comparisons) {
  if (inputs.label_count == 0) return;
  for (const RecordedMicroBatch& batch : inputs.micro_batches) {
    if (!batch.loss_weight) continue;
    const double share = static_cast<double>(batch.label_count) / static_cast<double>(inputs.label_count);
    // A weight that is no plain count may have been worked out in fp32; so may each of those in the total.
    const DType type = batch.loss_weight->dtype();
    const Spread spread(2 * rounding_variance(size_bytes(type) == 2 ? type : DType::kF32, 1, 0));
    comparisons.push_back({"loss_weight", "", batch.rank, batch.index,
                           std::abs(batch.weight() / inputs.total_weight - share) / (share > 0 ? share : 1),
                           spread.bound()});
  }
}

// No loss depends on a parameter that is not the model's.
void compare_foreign_gradients(const Snapshot& snapshot, const ModelInputs& inputs,
                               std::vector<ModelComparison>& comparisons) {
  const auto expect_zero = [&](const std::optional<Tensor>& gradient, ModelComparison comparison) {
    if (!gradient) return;
    const double square_sum = sum_of_squares(gradient->values());
    comparison.error = square_sum > 0 ? 1 : 0;
    if (std::isfinite(square_sum)) comparisons.push_back(std::move(comparison));
  };
  for (const std::string& name : inputs.foreign) {
    if (inputs.reduced_only)
      expect_zero(snapshot.find(0, keys::reduced_grad(name)), {"reduced_gradient", name});
    for (const RecordedMicroBatch& batch : inputs.micro_batches) {
      expect_zero(snapshot.find(batch.rank, keys::grad(batch.index, name)),
                  {"gradient", name, batch.rank, batch.index});
    }
  }
}

// Whether it matters what attention makes of a padding token that has no key left.
bool depends_on_padding(const ModelSpec& model, const RecordedMicroBatch& batch) {
  if (batch.tokens.mask.empty()) return false;
  const std::vector<int64_t> rows = batch.tokens.labelled_rows();
  return model.has_experts() || batch.last_logits ||
         std::any_of(rows.begin(), rows.end(), [&](int64_t row) { return batch.tokens.is_padding(row); });
}

// Empty if it would change nothing.
std::optional<ModelInputs> under_eager_attention(const ModelSpec& model, ModelInputs inputs) {
  bool matters = false;
  for (RecordedMicroBatch& batch : inputs.micro_batches) {
    batch.tokens.blind_rows_average = depends_on_padding(model, batch);
    matters |= batch.tokens.blind_rows_average;
  }
  return matters ? std::optional(std::move(inputs)) : std::nullopt;
}

// No error counts for more than that of a gradient turned right round.
double total_error(const ModelResult& result) {
  double total = 0;
  for (const ModelComparison& comparison : result.comparisons) total += std::fmin(comparison.error, 2);
  return total;
}

// Compares under the types that were asked for, and then under each allowance while something fails.
class Judge {
 public:
  Judge(const RunHeader& header, const Snapshot& snapshot, int threads,
        const std::function<void(std::string_view)>& progress)
      : header_(header), snapshot_(snapshot), threads_(threads), progress_(progress) {}

  ModelResult run(const ModelInputs& inputs) const {
    ModelResult result = at_best_precision(inputs);
    if (failure_count(result) == 0) return result;
    const std::optional<ModelInputs> eager = under_eager_attention(header_.model.value(), inputs);
    if (!eager || !comes_closer(*eager, result)) return result;
    ModelResult lenient = at_best_precision(*eager);
    if (!is_clearly_better(lenient, result)) return result;
    lenient.allowance += lenient.allowance.empty() ? "" : ", and ";
    lenient.allowance +=
        "a padding token with nothing to attend to averages its whole row, the future included, as in "
        "transformers' eager attention; give the token after it the label -100";
    return lenient;
  }

  // Whether nothing fails under these inputs, where `failed` is the result under the right ones.
  bool explains(const ModelInputs& inputs, const ModelResult& failed) const {
    const auto passes = [&](const ModelInputs& tried) {
      return comes_closer(tried, failed) && failure_count(at_best_precision(tried)) == 0;
    };
    if (passes(inputs)) return true;
    const std::optional<ModelInputs> eager = under_eager_attention(header_.model.value(), inputs);
    return eager && passes(*eager);
  }

 private:
  static bool is_clearly_better(const ModelResult& a, const ModelResult& b) {
    return 2 * failure_count(a) < failure_count(b);
  }

  // A failure takes many replays to confirm, which this spares nearly all wrong guesses.
  bool comes_closer(const ModelInputs& inputs, const ModelResult& failed) const {
    const ModelPrecision rough = {.types = header_.recipe.types, .single_replay = true};
    const ModelResult result = compare_with_reference(header_, snapshot_, inputs, rough, threads_, progress_);
    return failure_count(result) == 0 || total_error(result) < total_error(failed);
  }

  ModelResult at_best_precision(const ModelInputs& inputs) const {
    const auto compare = [&](const ModelPrecision& precision) {
      return compare_with_reference(header_, snapshot_, inputs, precision, threads_, progress_);
    };
    ModelResult result = compare({header_.recipe.types});
    for (const Allowance& allowance : find_allowances(header_, result)) {
      if (failure_count(result) == 0) break;
      ModelResult lenient = compare(allowance.precision);
      if (!is_clearly_better(lenient, result)) continue;
      result = std::move(lenient);
      result.allowance = allowance.description;
    }
    return result;
  }

  const RunHeader& header_;
  const Snapshot& snapshot_;
  int threads_;
  const std::function<void(std::string_view)>& progress_;
};

void diagnose(const Judge& judge, const Recipe& recipe, const ModelInputs& inputs, ModelResult& result) {
  if (failure_count(result) == 0) return;
  if (ModelComparison& last = result.comparisons.back();
      last.quantity == keys::kGradNorm && fails(last) && failure_count(result) == 1) {
    const bool clips = recipe.clip > 0 && inputs.grad_norm.value().item() > recipe.clip;
    last.cause = clips ? causes::kClipByWrongNorm : causes::kNormMisreported;
    return;
  }
  for (Misreading& misreading : misreadings(inputs)) {
    if (!judge.explains(misreading.inputs, result)) continue;
    result.departures = std::move(misreading.departures);
    return;
  }
}

}  // namespace

ModelResult check_model(const RunHeader& header, const StepRecord& record, int threads,
                        const std::function<void(std::string_view)>& progress, bool surveys) {
  ModelInputs inputs = read_model_inputs(header, record.before);
  inputs.surveys = surveys;
  if (!inputs.gap.empty()) return {.gap = inputs.gap};
  const Judge judge(header, record.before, threads, progress);
  ModelResult result = judge.run(inputs);
  diagnose(judge, header.recipe, inputs, result);
  result.empty = std::all_of(inputs.micro_batches.begin(), inputs.micro_batches.end(),
                             [](const RecordedMicroBatch& batch) { return batch.tokens.ids.empty(); });
  compare_loss_weights(inputs, result.comparisons);
  compare_foreign_gradients(record.before, inputs, result.comparisons);
  return result;
}

}  // namespace lockstep::oracles
