#include "oracles/update/step.h"

#include <fmt/core.h>

#include <cstring>
#include <exception>
#include <numeric>
#include <unordered_set>

#include "common/error.h"

namespace lockstep::oracles::update {
namespace {

// Below this, starting threads costs more than it saves.
constexpr int64_t kElementsForThreads = 1 << 16;

std::shared_ptr<const Snapshot> copy_of(const Run& run, const Snapshot& snapshot, bool with_gradients) {
  auto copy = std::make_shared<MemorySnapshot>(run.header.world_size);
  const auto keep = [&](int rank, const std::string& key) {
    const std::optional<Tensor> tensor = snapshot.find(rank, key);
    if (!tensor) return;
    Tensor own(tensor->dtype(), tensor->shape());
    if (own.count() > 0) std::memcpy(own.mutable_data(), tensor->data(), own.size_bytes());
    copy->tensors(rank).emplace(key, std::move(own));
  };
  for (const Parameter& parameter : run.parameters) {
    keep(0, keys::weight(parameter.name));
    keep(0, keys::master(parameter.name));
    for (const char* kind :
         {keys::kExpAvg, keys::kExpAvgSq, keys::kMomentum, keys::kAccumulated, keys::kUpdates})
      keep(0, keys::state(kind, parameter.name));
    if (with_gradients) keep(0, keys::reduced_grad(parameter.name));
  }
  for (int rank = 0; with_gradients && rank < run.header.world_size; ++rank) {
    keep(rank, keys::kGradNorm);
    keep(rank, keys::kSkipped);
    for (int64_t m = 0; m < run.header.micro_batches; ++m) {
      for (const Parameter& parameter : run.parameters) keep(rank, keys::grad(m, parameter.name));
    }
  }
  return copy;
}

}  // namespace

Run::Run(RunHeader run_header, VerifierOptions verifier_options)
    : header(std::move(run_header)),
      options(std::move(verifier_options)),
      arithmetic(header.recipe.types.master == DType::kF64 && header.recipe.types.state == DType::kF64
                     ? DType::kF64
                     : DType::kF32),
      has_zenflow(header.recipe.zenflow || !zero_setting(header, "zenflow").isNull()) {
  for (size_t group = 0; group < header.recipe.groups.size(); ++group) {
    for (const ParameterSpec& spec : header.recipe.groups[group].parameters) {
      const ElementSample* sample = header.sample_of(spec.name);
      const Shape shape = sample != nullptr ? Shape{sample->count()} : spec.shape;
      parameters.push_back({spec.name, shape, lockstep::element_count(shape), narrow<int>(group),
                            lockstep::element_count(spec.shape)});
      element_count += parameters.back().count;
    }
  }
  // A partial record may hold weights that are trained, though it lists them in no group.
  if (!header.partial) frozen = header.frozen;
  if (header.model && !header.partial && frozen.empty()) {
    std::unordered_set<std::string_view> trained;
    for (const Parameter& parameter : parameters) trained.insert(parameter.name);
    for (const ParameterSpec& spec : header.model->parameters()) {
      if (!trained.contains(spec.name)) frozen.push_back(spec.name);
    }
  }
  if (const std::optional<Sharding> sharding = stated_sharding(header))
    layout = make_layout(header, *sharding);
  largest_first_.resize(parameters.size());
  std::iota(largest_first_.begin(), largest_first_.end(), 0);
  std::stable_sort(largest_first_.begin(), largest_first_.end(),
                   [&](int a, int b) { return parameters[a].count > parameters[b].count; });
}

void Run::for_each_parameter(std::string_view activity, const std::function<void(int)>& work) const {
  if (element_count < kElementsForThreads) {
    if (options.progress) options.progress(activity);
    for (const int parameter : largest_first_) work(parameter);
    return;
  }
  std::vector<std::exception_ptr> errors(parameters.size());
#pragma omp parallel for schedule(dynamic) num_threads(std::max(1, options.threads))
  for (const int parameter : largest_first_) {
    try {
      if (options.progress) {
        const std::lock_guard lock(mutex_);
        options.progress(fmt::format("{}: {}", activity, parameters[parameter].name));
      }
      work(parameter);
    } catch (...) {  // An exception may not leave an OpenMP region.
      errors[parameter] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

Step::Step(const Run& of_run, const StepRecord& record, std::vector<Rate> group_rates,
           double assumed_loss_scale)
    : run(&of_run),
      index(record.step),
      before(&record.before),
      after(&record.after),
      rates(std::move(group_rates)),
      loss_scale(scalar(0, keys::kLossScale).value_or(assumed_loss_scale)) {
  if (!(loss_scale > 0 && std::isfinite(loss_scale))) {
    throw InputError(
        fmt::format("{}: loss_scale is {}, but must be finite and above 0", before->origin(0), loss_scale));
  }
  for (int rank = 0; rank < run->header.world_size; ++rank) {
    for (int64_t m = 0; m < run->header.micro_batches; ++m)
      shares.push_back(scalar(rank, keys::loss_weight(m)).value_or(1));
  }
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share = total > 0 ? share / total : 0;
  for (const Parameter& parameter : run->parameters) holds_parts = holds_parts || !parts(parameter).empty();
}

Step Step::retained() const {
  Step copy = *this;
  copy.own_before_ = copy_of(*run, *before, true);
  copy.own_after_ = copy_of(*run, *after, false);
  copy.before = copy.own_before_.get();
  copy.after = copy.own_after_.get();
  return copy;
}

std::vector<Part> Step::parts(const Parameter& parameter) const {
  std::vector<Part> parts;
  for (int64_t m = 0; m < run->header.micro_batches; ++m) {
    const std::string key = keys::grad(m, parameter.name);
    for (int rank = 0; rank < run->header.world_size; ++rank) {
      if (std::optional<Tensor> tensor = before->find(rank, key))
        parts.push_back({std::move(*tensor), rank, m});
    }
  }
  return parts;
}

std::optional<double> Step::scalar(int rank, const std::string& key) const {
  const std::optional<Tensor> tensor = before->find(rank, key);
  return tensor ? std::optional(tensor->item()) : std::nullopt;
}

std::optional<bool> Step::skipped() const {
  std::optional<bool> any;
  for (int rank = 0; rank < run->header.world_size; ++rank) {
    if (const std::optional<double> flag = scalar(rank, keys::kSkipped))
      any = any.value_or(false) || *flag != 0;
  }
  return any;
}

std::optional<double> Step::recorded_loss() const {
  double mean = 0;
  for (int rank = 0; rank < run->header.world_size; ++rank) {
    for (int64_t m = 0; m < run->header.micro_batches; ++m) {
      if (share(rank, m) == 0) continue;
      const std::optional<double> loss = scalar(rank, keys::loss(m));
      if (!loss) return std::nullopt;
      mean += share(rank, m) * *loss;
    }
  }
  return mean;
}

}  // namespace lockstep::oracles::update
