#include "common/trace_header.h"

#include <fmt/format.h>

#include <unordered_set>

#include "common/error.h"
#include "common/field.h"
#include "common/json.h"
#include "common/model_config.h"
#include "common/recipe_names.h"

namespace lockstep {
namespace {

constexpr int kFormat = 1;
constexpr int64_t kMaxWorldSize = 1 << 16;
constexpr int64_t kMaxSteps = 1'000'000;
constexpr int64_t kMaxMicroBatches = 1 << 16;
constexpr int64_t kMaxStartStep = int64_t{1} << 40;

constexpr std::array<std::pair<const char*, DType Types::*>, 5> kTypeKeys = {
    {{"compute", &Types::compute},
     {"accumulate", &Types::accumulate},
     {"reduce", &Types::reduce},
     {"master", &Types::master},
     {"state", &Types::state}}};

template <typename Enum>
Enum choice_or(const Field& field, std::span<const std::string_view> names, Enum absent) {
  return field.present() ? static_cast<Enum>(field.choice(names)) : absent;
}

template <typename Enum>
std::string name_in(std::span<const std::string_view> names, Enum value) {
  return std::string(names[static_cast<size_t>(value)]);
}

void read_muon(const Field& field, const Field& deepspeed, DType precision, ParameterGroup& group) {
  group.momentum = field["momentum"].number(kBelowOne);
  group.nesterov = field["nesterov"].flag_or(true);
  group.ns_steps = narrow<int>(field["ns_steps"].integer_or(group.ns_steps, 0, kMaxNsSteps));
  if (precision == DType::kF64) group.ns_precision = DType::kF64;
  if (field["ns_precision"].present()) group.ns_precision = field["ns_precision"].float_type();
  group.shape_factor = choice_or(field["shape_factor"], kShapeFactorNames, ShapeFactor::kOriginal);
  const Field method =
      field["ns_method"].present() ? field["ns_method"] : deepspeed["optimizer"]["params"]["ns_method"];
  group.ns_method =
      choice_or(method, kNsMethodNames, deepspeed.present() ? NsMethod::kGram : NsMethod::kStandard);
}

ParameterGroup read_group(const Field& field, const Field& deepspeed, DType precision) {
  ParameterGroup group;
  group.optimizer = static_cast<Optimizer>(field["optimizer"].choice(kOptimizerNames));
  group.weight_decay = field["weight_decay"].number_or(0, kNonNegative);
  if (group.optimizer == Optimizer::kMuon) {
    read_muon(field, deepspeed, precision, group);
  } else if (group.optimizer == Optimizer::kSgd) {
    group.momentum = field["momentum"].number_or(0, kNonNegative);
    group.nesterov = field["nesterov"].flag_or(false);
  } else {
    const std::vector<Field> betas = field["betas"].items();
    if (betas.size() != 2) field["betas"].expected("two numbers");
    group.beta1 = betas[0].number(kBelowOne);
    group.beta2 = betas[1].number(kBelowOne);
    group.eps = field["eps"].number(kNonNegative);
    group.bias_correction = field["bias_correction"].flag_or(true);
  }
  const Field parameters = field["parameters"].object();
  for (const std::string& name : parameters.keys()) {
    group.parameters.push_back({name, parameters[name].shape()});
    if (group.optimizer == Optimizer::kMuon && group.parameters.back().shape.size() < 2) {
      parameters[name].expected("a shape of at least two axes, as its optimizer is Muon");
    }
  }
  return group;
}

void read_groups(const Field& root, RunHeader& header) {
  if (header.forward_only) {
    if (!root["groups"].json().empty()) root["groups"].refuse("must be empty, as forward_only is true");
    return;
  }
  std::unordered_set<std::string> seen;
  for (const Field& field : root["groups"].items()) {
    ParameterGroup& group =
        header.recipe.groups.emplace_back(read_group(field, root["deepspeed"], header.precision));
    for (const ParameterSpec& parameter : group.parameters) {
      if (!seen.insert(parameter.name).second)
        field["parameters"][parameter.name].refuse("is in an earlier group too");
    }
    const Field lr = field["lr"];
    if (!lr.json().isArray() || lr.json().size() != header.steps) {
      lr.expected(fmt::format("a list of one rate for each of the {} steps", header.steps));
    }
    std::vector<double>& rates = header.rates.emplace_back();
    for (const Field& rate : lr.items()) rates.push_back(rate.number(kNonNegative));
    if (!rates.empty()) group.lr = rates.front();
  }
  if (seen.empty()) root["groups"].expected("a list of groups, with at least one parameter among them");
}

Types read_types(const Field& field, DType precision) {
  const DType wide = precision == DType::kF64 ? DType::kF64 : DType::kF32;
  Types types = {precision, precision, precision, wide, wide};
  for (const auto& [key, member] : kTypeKeys) {
    if (field[key].present()) types.*member = field[key].float_type();
  }
  return types;
}

LossScaling read_loss_scaling(const Field& field) {
  LossScaling scaling;
  scaling.dynamic = field["dynamic"].flag_or(scaling.dynamic);
  scaling.initial = field["initial"].number_or(scaling.initial, kPositive);
  scaling.window = field["window"].integer_or(scaling.window, 1);
  scaling.hysteresis = field["hysteresis"].integer_or(scaling.hysteresis);
  scaling.consecutive_hysteresis = field["consecutive_hysteresis"].flag_or(scaling.consecutive_hysteresis);
  scaling.minimum = field["minimum"].number_or(scaling.minimum, kPositive);
  return scaling;
}

std::optional<ZenFlow> read_zenflow(const Field& field) {
  if (!field.present()) return std::nullopt;
  ZenFlow zenflow;
  zenflow.topk_ratio = field.object()["topk_ratio"].number(kFraction);
  zenflow.warm_up_steps = field["full_warm_up_rounds"].integer_or(0);
  const Field interval = field["update_interval"];
  if (interval.json() != "auto") zenflow.update_interval = interval.integer(1);
  zenflow.auto_ratio = field["auto_ratio"].number_or(zenflow.auto_ratio, kFraction);
  zenflow.select_interval = field["select_interval"].integer_or(0);
  zenflow.overlap = field["overlap_step"].flag_or(false);
  return zenflow;
}

void read_model(const Field& field, const std::string& origin, RunHeader& header) {
  if (!field.present()) return;
  header.model_config = field.object().json();
  try {
    header.model = parse_model_config(header.model_config, "model");
  } catch (const InputError& error) {
    if (error.guard() != kUnsupportedModel) throw InputError(fmt::format("{}: {}", origin, error.what()));
    header.model_gap = error.what();
  }
}

void read_lora(const Field& field, RunHeader& header) {
  if (!field.present()) return;
  for (const std::string& module : field.object().keys()) header.lora[module] = field[module].number();
}

ElementSample read_sample(const Field& field) {
  ElementSample sample;
  if (!field.json().isArray()) field.expected("a list of [begin, end] runs");
  for (const Field& run : field.items()) {
    const std::vector<Field> ends = run.items();
    if (ends.size() != 2) run.expected("a begin and an end");
    const int64_t begin = ends[0].integer(0, kMaxTensorElements);
    if (begin < sample.extent()) run.expected("behind the run before it, as runs are ascending and disjoint");
    sample.append(begin, ends[1].integer(begin, kMaxTensorElements));
  }
  return sample;
}

void read_samples(const Field& field, RunHeader& header) {
  if (!field.present()) return;
  for (const std::string& name : field.object().keys()) header.sampled[name] = read_sample(field[name]);
  for (const ParameterGroup& group : header.recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters) {
      const ElementSample* sample = header.sample_of(parameter.name);
      if (sample == nullptr) continue;
      const Field runs = field[parameter.name];
      if (group.optimizer == Optimizer::kMuon || header.recipe.zenflow) {
        runs.refuse(
            "cannot be sampled, as Muon and ZenFlow are not elementwise; record it whole, or leave it out "
            "and "
            "set \"partial\": true");
      }
      if (sample->extent() > element_count(parameter.shape)) {
        runs.refuse(fmt::format("ends at {}, beyond the parameter's shape {}", sample->extent(),
                                to_string(parameter.shape)));
      }
    }
  }
}

// An object that is written in the order in which it was filled.
struct OrderedObject {
  Json::Value json = Json::objectValue;

  void add(const std::string& key, Json::Value value) {
    value.setOffsetStart(json.size());
    json[key] = std::move(value);
  }
};

Json::Value group_json(const ParameterGroup& group, const std::vector<double>& rates) {
  OrderedObject out;
  out.add("optimizer", name_in(kOptimizerNames, group.optimizer));
  out.add("lr", to_json_list(rates));
  out.add("weight_decay", group.weight_decay);
  if (group.optimizer == Optimizer::kMuon || group.optimizer == Optimizer::kSgd) {
    out.add("momentum", group.momentum);
    out.add("nesterov", group.nesterov);
  } else {
    out.add("betas", to_json_list(std::array{group.beta1, group.beta2}));
    out.add("eps", group.eps);
    if (!group.bias_correction) out.add("bias_correction", false);
  }
  if (group.optimizer == Optimizer::kMuon) {
    out.add("ns_steps", group.ns_steps);
    out.add("ns_method", name_in(kNsMethodNames, group.ns_method));
    out.add("ns_precision", std::string(name_of(group.ns_precision)));
    out.add("shape_factor", name_in(kShapeFactorNames, group.shape_factor));
  }
  OrderedObject parameters;
  for (const ParameterSpec& parameter : group.parameters)
    parameters.add(parameter.name, to_json_list(parameter.shape));
  out.add("parameters", std::move(parameters.json));
  return out.json;
}

Json::Value zenflow_json(const ZenFlow& zenflow) {
  Json::Value json;
  json["topk_ratio"] = zenflow.topk_ratio;
  json["full_warm_up_rounds"] = zenflow.warm_up_steps;
  json["update_interval"] = zenflow.update_interval > 0 ? Json::Value(zenflow.update_interval) : "auto";
  json["auto_ratio"] = zenflow.auto_ratio;
  json["select_interval"] = zenflow.select_interval;
  json["overlap_step"] = zenflow.overlap;
  return json;
}

Json::Value loss_scaling_json(const LossScaling& scaling) {
  Json::Value json;
  json["dynamic"] = scaling.dynamic;
  json["initial"] = scaling.initial;
  json["window"] = scaling.window;
  json["hysteresis"] = scaling.hysteresis;
  json["consecutive_hysteresis"] = scaling.consecutive_hysteresis;
  json["minimum"] = scaling.minimum;
  return json;
}

Json::Value sample_json(const ElementSample& sample) {
  Json::Value runs = Json::arrayValue;
  for (const ElementSample::Run& run : sample.runs()) runs.append(to_json_list(Shape{run.begin, run.end}));
  return runs;
}

}  // namespace

RunHeader parse_trace_header(const Json::Value& json, const std::string& origin) {
  const Field root(json, origin);
  if (const int64_t format = root.object()["format"].integer(1); format > kFormat) {
    root["format"].refuse(
        fmt::format("is {}, but this lockstep reads format {}; update lockstep", format, kFormat));
  }
  RunHeader header;
  header.producer = root["producer"].present() ? root["producer"].text() : "unknown";
  header.world_size = narrow<int>(root["world_size"].integer(1, kMaxWorldSize));
  header.steps = root["steps"].integer(0, kMaxSteps);
  header.micro_batches = root["micro_batches"].integer(1, kMaxMicroBatches);
  header.start_step = root["start_step"].integer_or(0, 0, kMaxStartStep);
  header.partial = root["partial"].flag_or(false);
  header.forward_only = root["forward_only"].flag_or(false);
  header.precision = root["precision"].float_type();
  header.types_stated = root["types"].present();
  header.loss_scaling_stated = root["loss_scaling"].present();
  if (root["deepspeed"].present()) header.deepspeed = root["deepspeed"].object().json();

  Recipe& recipe = header.recipe;
  recipe.types = read_types(root["types"], header.precision);
  recipe.loss_scaling = read_loss_scaling(root["loss_scaling"]);
  recipe.zenflow = read_zenflow(root["zenflow"]);
  recipe.unused = choice_or(root["unused"], kUnusedNames, Recipe::Unused::kZero);
  if (!header.forward_only) recipe.clip = root["clip"].number(kNonNegative);
  recipe.expert_capacity_factor = root["expert_capacity_factor"].number_or(0, kNonNegative);
  recipe.gradient_factor = root["gradient_factor"].number_or(1, kPositive);
  read_groups(root, header);
  read_model(root["model"], origin, header);
  if (const Field gap = root["model_gap"]; gap.present()) {
    header.model_gap = gap.text();
    if (header.model_gap.empty()) gap.expected("the reason why the model cannot be recomputed");
    header.model.reset();
  }
  read_lora(root["lora"], header);
  read_samples(root["sampled"], header);
  return header;
}

Json::Value trace_header_json(const RunHeader& header) {
  const Recipe& recipe = header.recipe;
  LOCKSTEP_CHECK(header.rates.size() == recipe.groups.size());
  OrderedObject out;
  out.add("format", kFormat);
  out.add("producer", header.producer);
  out.add("world_size", header.world_size);
  out.add("steps", header.steps);
  out.add("micro_batches", header.micro_batches);
  out.add("precision", std::string(name_of(header.precision)));
  out.add("clip", recipe.clip);
  out.add("unused", name_in(kUnusedNames, recipe.unused));
  if (header.start_step > 0) out.add("start_step", header.start_step);
  if (header.partial) out.add("partial", true);
  if (header.forward_only) out.add("forward_only", true);
  if (recipe.expert_capacity_factor > 0) out.add("expert_capacity_factor", recipe.expert_capacity_factor);
  if (recipe.gradient_factor != 1) out.add("gradient_factor", recipe.gradient_factor);
  if (header.types_stated) {
    OrderedObject types;
    for (const auto& [key, member] : kTypeKeys) types.add(key, std::string(name_of(recipe.types.*member)));
    out.add("types", types.json);
  }
  if (header.loss_scaling_stated) out.add("loss_scaling", loss_scaling_json(recipe.loss_scaling));
  if (recipe.zenflow) out.add("zenflow", zenflow_json(*recipe.zenflow));
  Json::Value groups = Json::arrayValue;
  for (size_t g = 0; g < recipe.groups.size(); ++g) {
    LOCKSTEP_CHECK(std::ssize(header.rates[g]) == header.steps);
    groups.append(group_json(recipe.groups[g], header.rates[g]));
  }
  out.add("groups", std::move(groups));
  if (!header.deepspeed.isNull()) out.add("deepspeed", header.deepspeed);
  if (!header.model_config.isNull()) out.add("model", header.model_config);
  if (!header.model_gap.empty()) out.add("model_gap", header.model_gap);
  Json::Value lora, sampled;
  for (const auto& [module, scaling] : header.lora) lora[module] = scaling;
  for (const auto& [name, sample] : header.sampled) sampled[name] = sample_json(sample);
  if (!lora.isNull()) out.add("lora", std::move(lora));
  if (!sampled.isNull()) out.add("sampled", std::move(sampled));
  return out.json;
}

}  // namespace lockstep
