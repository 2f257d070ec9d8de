#include "properties/restart.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "common/checkpoint/disk.h"
#include "common/checkpoint/export.h"
#include "common/json.h"

namespace lockstep::properties {
namespace {

namespace fs = std::filesystem;

fs::path folder_numbered(double number) {
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  if (error)
    throw UnavailableError("there is no temporary folder for a checkpoint; set TMPDIR to a writable one");
  return temporary / fmt::format("lockstep-restart-{:.0f}", number);
}

// Returns its number.
double make_private_folder() {
  thread_local std::mt19937_64 random(std::random_device{}());
  for (;;) {
    const auto number = static_cast<double>(random() >> 16);
    std::error_code error;
    if (fs::create_directory(folder_numbered(number), error)) {
      fs::permissions(folder_numbered(number), fs::perms::owner_all, error);
      if (!error) return number;
    }
    if (error)
      throw UnavailableError(fmt::format("cannot make {}: {}; set TMPDIR to a writable folder",
                                         folder_numbered(number).string(), error.message()));
  }
}

}  // namespace

Restarter::Restarter(const Run& run, const Runner& runner)
    : run_(run), runner_(runner), restart_(run.spec().restart.value()), manifests_(run) {
  const auto make = [&](int rank) {
    owns_folder_ = rank == 0;
    return owns_folder_ ? make_private_folder() : 0;
  };
  if (run.spec().backend == Backend::kSim) {
    folder_ = folder_numbered(make(0));
  } else {
    folder_ = folder_numbered(sum_over_ranks(runner, make));
    shared_ = sum_over_ranks(runner, [&](int) { return checkpoint::is_taken(folder_) ? 0 : 1; }) == 0;
  }
  target_ = {.layout = manifests_.layout(),
             .durable = false,
             .draft =
                 [this](int64_t step) {
                   return engine::SaveTarget::Draft{folder_, manifests_.id_at(step)};
                 },
             .begin =
                 [this](const Counters& counters) {
                   return [this, counters] {
                     write_text_file(folder_ / checkpoint::kManifestFile, to_text(manifests_.at(counters)));
                   };
                 }};
}

Restarter::~Restarter() {
  std::error_code ignored;
  if (owns_folder_) fs::remove_all(folder_, ignored);
}

engine::Validation Restarter::validation() {
  return {&run_.samples(), run_.setup().samples_of(restart_.step), /*interval=*/1,
          [this](int64_t steps_done, double loss) {
            if (steps_done == restart_.step) validation_loss_ = loss;
          }};
}

engine::Job Restarter::first_leg() {
  engine::Job job = run_.job();
  job.steps = restart_.step;
  job.save_target = &target_;
  job.validation = validation();
  return job;
}

const Run& Restarter::resume() {
  Case spec = run_.spec();
  if (spec.backend != Backend::kSim)
    sum_over_ranks(runner_, [](int) { return 0; });  // Until rank 0 has committed.
  spec.restart.reset();
  spec.checkpoint = folder_;
  spec.shape.ranks = restart_.ranks.value_or(spec.shape.ranks);
  for (const std::string& assignment : restart_.overrides) apply_override(spec.config, assignment);
  const Run& resumed = resumed_.emplace(std::move(spec), run_.bug());
  Recipe recipe = resumed.header().recipe;
  recipe.gradient_factor =
      run_.setup().recipe.gradient_factor;  // Under a "sum" reduction it follows the ranks.
  if (recipe != run_.header().recipe)
    throw InputError(
        fmt::format("{}: restart.set changes the maths; it may only change how the work is spread",
                    run_.spec().config.origin));
  return resumed;
}

engine::Job Restarter::second_leg() {
  engine::Job job = resumed_.value().job();
  job.validation = validation();
  return job;
}

oracles::Finding Restarter::finding(std::string quantity, std::string parameter,
                                    std::string explanation) const {
  return {.step = restart_.step - run_.job().first_step(),
          .parameter = std::move(parameter),
          .quantity = std::move(quantity),
          .error = 1,
          .explanation = std::move(explanation)};
}

std::vector<oracles::Finding> Restarter::check_export(const MemorySnapshot& saved) const {
  const ModelSpec& model = run_.setup().model;
  export_model(*run_.open_for_export(folder_), folder_, run_.setup().recipe.types.compute);
  const std::unique_ptr<WeightSource> exported = stored_weights(folder_, model, /*seed=*/0);
  for (const ParameterSpec& parameter : model.parameters()) {
    const Tensor weight = saved.find(0, keys::weight(parameter.name)).value();
    const Tensor flat = exported->read(parameter, 0, weight.count());
    if (flat.dtype() != weight.dtype() ||
        !std::equal(flat.data(), flat.data() + flat.size_bytes(), weight.data()))
      return {finding("export", parameter.name, "the exported weight is not the one that forward uses")};
  }
  return {};
}

std::vector<oracles::Finding> Restarter::check_state(const MemorySnapshot& saved,
                                                     const MemorySnapshot& restored) const {
  std::optional<std::string> first;
  for (const auto& [key, tensor] : saved.tensors(0)) {
    const std::optional<Tensor> other = restored.find(0, key);
    if (!(other && other->same_bits(tensor))) first = std::min(key, first.value_or(key));
  }
  if (!first) return {};
  return {finding("resume", first->substr(first->rfind('/') + 1),
                  fmt::format("{} is not what was saved", *first))};
}

// Another layout sums in another order.
std::vector<oracles::Finding> Restarter::check_validation(double first_resumed_loss) const {
  if (restart_.reshards() || validation_loss_ == first_resumed_loss ||
      (std::isnan(validation_loss_) && std::isnan(first_resumed_loss)))
    return {};
  return {finding("validation", "",
                  fmt::format("validation gives a loss of {} on samples whose training loss is {}",
                              validation_loss_, first_resumed_loss))};
}

}  // namespace lockstep::properties
