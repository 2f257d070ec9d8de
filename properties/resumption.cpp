#include "properties/resumption.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/checkpoint/checksum.h"
#include "common/field.h"
#include "common/json.h"

namespace lockstep::properties {
namespace {

constexpr const char* kTotalKey = "train_batch_size";
constexpr const char* kMicroKey = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulationKey = "gradient_accumulation_steps";
constexpr std::string_view kStartAnew = "or start a new run from the model that `lockstep ckpt export` gives";

std::string digest_of(std::string_view bytes) { return fmt::format("{:016x}", checksum(bytes)); }

std::string zenflow_settings(const std::optional<ZenFlow>& zenflow) {
  if (!zenflow) return "";
  return fmt::format(
      "topk_ratio {}, warm-up {}, update_interval {}, a selection every {} steps, overlap_step {}",
      zenflow->topk_ratio, zenflow->warm_up_steps, zenflow->update_interval, zenflow->select_interval,
      zenflow->overlap);
}

void list_changes(const Json::Value& then, const Json::Value& now, const std::string& key,
                  std::vector<std::string>& out) {
  const auto shown = [](const Json::Value& value) { return value.isNull() ? "absent" : excerpt(value); };
  if (!then.isObject() || !now.isObject()) {
    if (to_json_text(then) != to_json_text(now))
      out.push_back(fmt::format("{} from {} to {}", key, shown(then), shown(now)));
    return;
  }
  std::set<std::string> members;
  for (const Json::Value* object : {&then, &now}) {
    for (const std::string& member : object->getMemberNames()) members.insert(member);
  }
  for (const std::string& member : members)
    list_changes(then[member], now[member], key.empty() ? member : fmt::format("{}.{}", key, member), out);
}

// Empty if they have the same tensors and state.
std::string first_misfit(const SavedTensors& saved, const SavedTensors& needed) {
  for (const auto& [name, tensor] : needed) {
    const auto found = saved.find(name);
    if (found == saved.end()) return fmt::format("it lacks {}; use the model that it was saved with", name);
    if (found->second.shape != tensor.shape) {
      return fmt::format("its {} has shape {}, and this run's has {}; use the model that it was saved with",
                         name, to_string(found->second.shape), to_string(tensor.shape));
    }
    if (found->second.kinds != tensor.kinds) {
      return fmt::format(
          "of {} it holds {}, and this run needs {}; keep the optimizer and the frozen parameters", name,
          fmt::join(found->second.kinds, " + "), fmt::join(tensor.kinds, " + "));
    }
  }
  for (const auto& entry : saved) {
    if (!needed.contains(entry.first))
      return fmt::format("this run lacks its {}; use the model that it was saved with", entry.first);
  }
  return "";
}

}  // namespace

std::string data_digest(const SampleSource& samples, int64_t taken) {
  const int64_t length = samples.length();
  std::vector<int64_t> values(4 * length);
  const auto part = [&](int index) { return std::span(values).subspan(index * length, length); };
  samples.read(0, part(0), part(1));
  samples.read(taken - 1, part(2), part(3));
  return digest_of({reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes()});
}

Manifests::Manifests(const Run& run) : run_(run) {
  const engine::Setup& setup = run.setup();
  Json::Value spec = to_json(run.spec());
  const std::string model_folder = spec["weights"].asString();
  for (const char* path : {"weights", "data", "checkpoint"})
    spec.removeMember(path);  // Machines may differ in these.
  spec["data"] = data_digest(run.samples(), setup.batch_size);
  const Checkpoint* parent = run.checkpoint();
  if (parent != nullptr) spec["checkpoint"] = parent->manifest().id;
  const std::string id = digest_of(to_json_text(spec, /*indented=*/false));
  common_ = {.run = parent == nullptr ? id : parent->manifest().run,
             .id = id,
             .model = run.spec().model.config,
             .model_folder = model_folder,
             .config = run.spec().config.json,
             .precision = setup.recipe.types.compute,
             .ranks = setup.plan.ranks,
             .batch_size = setup.batch_size,
             .micro_batch_size = setup.plan.micro_batch_size,
             .zenflow = zenflow_settings(setup.recipe.zenflow),
             .tensors = engine::saved_tensors(setup)};
}

std::string Manifests::id_at(int64_t step) const { return fmt::format("{}-{}", common_.id, step); }

Manifest Manifests::at(const Counters& counters) const {
  Manifest manifest = common_;
  const int64_t taken = counters.step * manifest.batch_size;
  manifest.id = id_at(counters.step);
  manifest.epoch = taken / run_.samples().sample_count().value_or(INT64_MAX);
  manifest.counters = counters;
  manifest.data = data_digest(run_.samples(), taken);
  return manifest;
}

ResolvedConfig resolve_resumed_config(const Case& spec, const ModelSpec& model,
                                      const Checkpoint& checkpoint) {
  const Manifest& saved = checkpoint.manifest();
  const auto unedited = [&](const char* key) {
    return to_json_text(spec.config.json[key]) == to_json_text(saved.config[key]);
  };
  if (!(unedited(kTotalKey) && unedited(kMicroKey) && unedited(kAccumulationKey))) {
    ResolvedConfig resolved = resolve_config(spec.config, model, spec.shape);
    if (resolved.plan.global_batch_size() == saved.batch_size) return resolved;
    throw InputError(
        fmt::format("{}: it gives a global batch of {} samples, but {} has one of {}, which a resumed run "
                    "keeps; put its batch sizes back, {}",
                    spec.config.origin, resolved.plan.global_batch_size(), checkpoint.folder().string(),
                    saved.batch_size, kStartAnew));
  }
  ConfigFile config = spec.config;
  config.json.removeMember(kTotalKey);
  config.json[kMicroKey] = saved.micro_batch_size;
  config.json[kAccumulationKey] = 1;
  const int data_ranks = resolve_config(config, model, spec.shape).plan.data_ranks();
  // A micro-batch never grows, since memory is sized for it. For experts it is part of the maths.
  const int64_t share = engine::parts_for(saved.batch_size, data_ranks);
  const int64_t micro =
      model.has_experts() ? saved.micro_batch_size : std::min(saved.micro_batch_size, share);
  config.json[kMicroKey] = micro;
  config.json[kAccumulationKey] = engine::parts_for(share, micro);
  ResolvedConfig resolved = resolve_config(config, model, spec.shape);
  if (spec.shape.ranks != saved.ranks) {
    resolved.notes.push_back(
        fmt::format("saved by {} ranks; to keep the global batch of {} samples, each of {} takes {} "
                    "micro-batches of at most {}",
                    saved.ranks, saved.batch_size, data_ranks, resolved.plan.micro_batches, micro));
  }
  return resolved;
}

std::vector<std::string> require_resumable(const Run& run, const Checkpoint& checkpoint) {
  const Manifest& saved = checkpoint.manifest();
  const auto refuse = [&](std::string_view problem) {
    throw InputError(
        fmt::format("{}: cannot resume from it: {}, {}", checkpoint.folder().string(), problem, kStartAnew));
  };
  if (const std::string now = zenflow_settings(run.setup().recipe.zenflow); now != saved.zenflow) {
    refuse(fmt::format(
        "its ZenFlow settings are ({}), and this run's are ({}); put zero_optimization.zenflow back",
        saved.zenflow.empty() ? "off" : saved.zenflow, now.empty() ? "off" : now));
  }
  if (const std::string misfit = first_misfit(saved.tensors, engine::saved_tensors(run.setup()));
      !misfit.empty())
    refuse(misfit);
  if (data_digest(run.samples(), saved.counters.step * saved.batch_size) != saved.data)
    refuse("it was trained on other samples; give the same --data, --seq-len and --seed");

  std::vector<std::string> changes;
  list_changes(saved.config, run.spec().config.json, "", changes);
  list_changes(saved.model, run.spec().model.config, "model", changes);
  if (const DType now = run.setup().recipe.types.compute; now != saved.precision)
    changes.push_back(fmt::format("the precision from {} to {}", name_of(saved.precision), name_of(now)));
  for (std::string& change : changes) change.insert(0, "changed since the checkpoint: ");
  return changes;
}

}  // namespace lockstep::properties
