// Times the expert layers of a model, forward and backward on one core, against that core's limits.
#include <fmt/core.h>

#include <cmath>
#include <ctime>
#include <iostream>

#include "common/config/config.h"
#include "common/model_config.h"
#include "engine/backends/sim_backend.h"
#include "engine/model/expert_block.h"

namespace lockstep::engine {
namespace {

// Scales each router's rows apart, so that a few experts win most tokens.
class SkewedWeights final : public WeightSource {
 public:
  SkewedWeights(const ModelSpec& model, double skew) : seeded_(seeded_weights(model, 0)), skew_(skew) {}

  Tensor read(const ParameterSpec& parameter, int64_t begin, int64_t end) const override {
    Tensor tensor = seeded_->read(parameter, begin, end);
    if (!parameter.name.ends_with(".gate.weight")) return tensor;
    std::vector<double> values = tensor.values();
    for (int64_t i = begin; i < end; ++i) {
      const int64_t expert = i / parameter.shape[1];
      values[i - begin] /= std::pow(1 + expert, skew_);
    }
    return Tensor::from(values, {end - begin});
  }

 private:
  std::unique_ptr<WeightSource> seeded_;
  double skew_;
};

// The least CPU time of several runs, the first of which also warms up.
double seconds_of(Scheduler& scheduler, const std::function<void()>& launch) {
  double best = INFINITY;
  for (int run = 0; run < 6; ++run) {
    const std::clock_t start = std::clock();
    launch();
    scheduler.synchronize_all();
    best = std::min(best, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return best;
}

Span random_values(Rank& rank, const WeightSource& source, int64_t count, int64_t variant = 0) {
  const Span span = rank.scheduler.allocate("benchmark", rank.types.compute, count);
  rank.scheduler.compute(Upload{source.read({std::to_string(variant), {count}}, 0, count), span});
  return span;
}

// The least time that the products' arithmetic, or else moving weights and gradients, can take.
double limit_seconds(Rank& rank, const WeightSource& source, int64_t layers) {
  constexpr int64_t kSide = 1024;
  constexpr int64_t kCopied = int64_t{1} << 26;
  Scheduler& scheduler = rank.scheduler;
  const Span a = random_values(rank, source, kSide * kSide);
  const Span product = scheduler.allocate("benchmark", rank.wide(), a.count);
  const double flops = 2 * std::pow(kSide, 3) / seconds_of(scheduler, [&] {
                         scheduler.compute(MatMul{a, a, product, kSide, kSide, kSide});
                       });
  const Span from = scheduler.allocate("benchmark", DType::kF32, kCopied);
  const Span to = scheduler.allocate("benchmark", DType::kF32, kCopied);
  const double bandwidth = 2 * static_cast<double>(to.size_bytes()) / seconds_of(scheduler, [&] {
                             scheduler.compute(HostCopy{from, to});
                           });

  const ExpertSpec& experts = rank.setup.model.experts;
  const auto weights = static_cast<double>(layers * 3 * experts.width * rank.setup.model.hidden_size);
  const double arithmetic =
      6 * weights * static_cast<double>(rank.setup.sample_length * experts.per_token) / flops;
  const double traffic =
      weights *
      static_cast<double>(experts.count * (2 * size_bytes(rank.types.compute) + size_bytes(rank.wide()))) /
      bandwidth;
  fmt::print("limits: {:.1f} ms at {:.0f} GFLOP/s, {:.1f} ms at {:.1f} GB/s\n", 1e3 * arithmetic, flops / 1e9,
             1e3 * traffic, bandwidth / 1e9);
  return std::max(arithmetic, traffic);
}

void measure(Rank& rank, double skew) {
  const ModelSpec& model = rank.setup.model;
  const SkewedWeights source(model, skew);
  WeightStore weights(rank);
  GradientStore gradients(rank);
  Layers layers(rank, weights, &gradients);
  ExpertBlock block(layers);
  weights.load(source, /*keeps_digits=*/false);
  weights.publish();

  const int64_t tokens = rank.setup.sample_length;
  const int64_t count = tokens * model.hidden_size;
  const Rows output = layers.workspace(tokens, model.hidden_size);
  const Span d_output = random_values(rank, source, count);
  const Span labels = layers.workspace(1, 1, DType::kF64).span;
  rank.scheduler.compute(Upload{Tensor::scalar(1), labels});
  const MicroBatch batch{.layout = {rank.setup, 0, 1}, .labels = 1, .label_count = labels};
  std::vector<int> sparse;
  for (int layer = 0; layer < model.layer_count; ++layer) {
    if (model.is_sparse(layer)) sparse.push_back(layer);
  }
  // Each run has other tokens, and so other sizes of products, as each step of training has.
  std::vector<Span> inputs(6);
  for (size_t run = 0; run < inputs.size(); ++run) inputs[run] = random_values(rank, source, count, 1 + run);
  size_t run = 0;
  const double seconds = seconds_of(rank.scheduler, [&] {
    const Rows input{inputs.at(run++), tokens, model.hidden_size};
    const auto enter = [&](int layer) {
      weights.expect(std::array{TensorTable::layer_unit(layer)});
      layers.enter(TensorTable::layer_unit(layer));
    };
    block.router().begin_micro_batch();
    for (const int layer : sparse) {
      enter(layer);
      block.forward(batch.layout, layer, input, output);
    }
    block.router().balance(batch, layers.workspace(1, 1, rank.wide()).span);
    rank.scheduler.compute(Copy{d_output, layers.d_residual.span});
    for (auto layer = sparse.rbegin(); layer != sparse.rend(); ++layer) {
      enter(*layer);
      block.backward(batch, *layer, input);
    }
  });
  std::vector<int64_t> load(model.experts.count);
  for (const int64_t expert : block.router().assignments()[sparse.front()].choices) ++load[expert];
  const auto [fewest, most] = std::minmax_element(load.begin(), load.end());
  const double limit = limit_seconds(rank, source, std::ssize(sparse));
  fmt::print("{} to {} rows an expert: {:.1f} ms, {:.0f}% of the limit\n", *fewest, *most, 1e3 * seconds,
             100 * limit / seconds);
}

void run(const std::string& model_path, const std::string& precision, int64_t length) {
  const ModelFiles files = open_model(model_path);
  const ModelSpec model = parse_model_config(files.config, files.config_file.string());
  if (!model.has_experts() || !parse_float_type(precision) || length < 1)
    throw InputError("it needs a model with experts, a float type and a length");
  const ResolvedConfig config = resolve_config({"the default config", Json::objectValue}, model,
                                               {.precision = parse_float_type(precision)});
  const Setup setup(model, config.recipe, config.plan, length);
  for (const double skew : {0.0, 0.7}) {
    run_on_sim(1, 0, 1, [&](Device& device, Communicator& communicator) {
      Rank rank(setup, device, communicator);
      measure(rank, skew);
    });
  }
}

}  // namespace
}  // namespace lockstep::engine

int main(int argc, char** argv) try {
  if (argc != 4) throw lockstep::InputError("usage: bench_experts MODEL PRECISION LENGTH");
  lockstep::engine::run(argv[1], argv[2], std::stoll(argv[3]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
