#include "oracles/diff/recipes.h"

#include <fmt/format.h>

#include <map>
#include <variant>

#include "common/recipe_names.h"
#include "oracles/causes.h"
#include "reference/newton_schulz.h"
#include "reference/optimizer.h"

namespace lockstep::oracles::diff {
namespace {

using Value = std::variant<double, std::string>;
using Settings = std::map<std::string, Value>;

constexpr std::string_view kSettingDiffers = "setting-differs";
constexpr std::string_view kParametersDiffer = "parameters-differ";

template <typename T>
std::string text(const T& value) {
  return fmt::format("{}", value);
}

// A trainer may hold a setting in its kernels' type, and work a rate out in several operations.
bool same_number(const Sides& sides, double a, double b, double magnitude) {
  constexpr double kOperations = 8;
  const DType held = update::coarser(sides[0].run.arithmetic, sides[1].run.arithmetic);
  return std::abs(a - b) <= update::Rounding(held).unit * std::max(std::abs(a), std::abs(b)) +
                                kOperations * update::Rounding(DType::kF64).unit * magnitude;
}

Settings run_settings(const Recipe& recipe) {
  Settings settings = {{"clip", recipe.clip},
                       {"gradient_factor", recipe.gradient_factor},
                       {"expert_capacity_factor", recipe.expert_capacity_factor},
                       {"zenflow", recipe.zenflow ? "on" : "off"}};
  if (const std::optional<ZenFlow>& zenflow = recipe.zenflow) {
    settings.insert(
        {{"zenflow.topk_ratio", zenflow->topk_ratio},
         {"zenflow.full_warm_up_rounds", text(zenflow->warm_up_steps)},
         {"zenflow.update_interval", zenflow->update_interval > 0 ? text(zenflow->update_interval) : "auto"},
         {"zenflow.select_interval", text(zenflow->select_interval)},
         {"zenflow.overlap_step", text(zenflow->overlap)}});
    if (zenflow->update_interval == 0) settings["zenflow.auto_ratio"] = zenflow->auto_ratio;
  }
  return settings;
}

// Those that the parameters' shapes do not show.
Settings model_settings(const ModelSpec& model) {
  constexpr std::array kScalings = {"default", "linear", "llama3", "yarn"};
  const RopeSpec& rope = model.rope;
  std::vector<int64_t> windows(model.layer_count);
  for (int64_t layer = 0; layer < model.layer_count; ++layer) windows[layer] = model.window_of(layer);
  Settings settings = {
      {"num_attention_heads", text(model.head_count)},
      {"rms_norm_eps", model.rms_norm_eps},
      {"pad_token_id", model.pad_token_id ? text(*model.pad_token_id) : "unset"},
      {"sliding_window", fmt::format("[{}]", fmt::join(windows, ", "))},
      {"rope_theta", rope.theta},
      {"rope_type", kScalings.at(static_cast<size_t>(rope.scaling))},
      {"rope_parameters.factor", rope.factor},
      {"rope_parameters.original_max_position_embeddings", text(rope.original_max_positions)},
      {"rope_parameters.low_freq_factor", rope.low_freq_factor},
      {"rope_parameters.high_freq_factor", rope.high_freq_factor},
      {"rope_parameters.beta_fast", rope.beta_fast},
      {"rope_parameters.beta_slow", rope.beta_slow},
      {"rope_parameters.truncate", text(rope.truncate)},
      {"rope_parameters.attention_factor", rope.attention_factor}};
  if (model.has_experts()) {
    settings.insert({{"num_experts_per_tok", text(model.experts.per_token)},
                     {"norm_topk_prob", text(model.experts.renormalise)},
                     {"router_aux_loss_coef", model.experts.balancing_weight}});
  }
  return settings;
}

Settings parameter_settings(const RunHeader& header, const Place& place) {
  Settings settings = {{"shape", to_string(place.shape)}, {"optimizer", "none (frozen)"}};
  if (place.group == kFrozen) return settings;
  const ParameterGroup& group = header.recipe.groups[place.group];
  // Without decay, the two are one.
  const bool plain_adam = group.optimizer == Optimizer::kAdam && group.weight_decay == 0;
  settings["optimizer"] =
      text(kOptimizerNames[static_cast<size_t>(plain_adam ? Optimizer::kAdamW : group.optimizer)]);
  settings["weight_decay"] = group.weight_decay;
  if (const size_t end = place.stored.name.rfind(".lora_"); end != std::string::npos) {
    const auto scaling = header.lora.find(place.stored.name.substr(0, end));
    if (scaling != header.lora.end()) settings["the LoRA scaling"] = scaling->second;
  }
  if (reference::is_adam(group.optimizer)) {
    settings.insert({{"betas[0]", group.beta1},
                     {"betas[1]", group.beta2},
                     {"eps", group.eps},
                     {"bias_correction", text(group.bias_correction)}});
    return settings;
  }
  settings.insert({{"momentum", group.momentum}, {"nesterov", text(group.nesterov && group.momentum != 0)}});
  if (group.optimizer == Optimizer::kMuon) {
    const reference::MatrixStack stack(place.stored.shape);
    settings.insert(
        {{"ns_steps", text(group.ns_steps)},
         {"the matrix that Muon orthogonalises", to_string({stack.rows, stack.columns})},
         {"Muon's shape factor", reference::shape_factor(group.shape_factor, stack.rows, stack.columns)}});
  }
  return settings;
}

// A setting that one side lacks follows from another that differs.
std::vector<std::string> disagreements(const Sides& sides, const Settings& a, const Settings& b) {
  const auto shown = [](const Value& value) {
    return std::visit([](const auto& v) { return text(v); }, value);
  };
  std::vector<std::string> found;
  for (const auto& [key, value] : a) {
    const auto other = b.find(key);
    if (other == b.end() || value == other->second) continue;
    const double* number = std::get_if<double>(&value);
    if (number != nullptr && same_number(sides, *number, std::get<double>(other->second), *number)) continue;
    found.push_back(fmt::format("{} is {} in A and {} in B", key, shown(value), shown(other->second)));
  }
  return found;
}

std::string named(const std::string& first, size_t count) {
  return count == 1 ? first
                    : fmt::format("{} and {}", first, counted(static_cast<int64_t>(count) - 1, "other"));
}

void compare_parameter_lists(const Sides& sides, const Pairing& pairing, Result& result) {
  std::array<int64_t, 2> elements = {};
  for (const int side : {0, 1}) {
    for (const ParameterSpec& spec : pairing.alone[side]) elements[side] += element_count(spec.shape);
  }
  if (elements[0] > 0 && elements[0] == elements[1]) {
    return result.doubt(
        Stage::kRecipe,
        fmt::format("A's {} may be B's {}, but the names do not match; record both under the same names",
                    named(pairing.alone[0].front().name, pairing.alone[0].size()),
                    named(pairing.alone[1].front().name, pairing.alone[1].size())));
  }
  for (const int side : {0, 1}) {
    if (elements[side] == 0) continue;
    const std::string names = named(pairing.alone[side].front().name, pairing.alone[side].size());
    if (sides[1 - side].header().partial) {
      result.notes.insert(fmt::format("{} is partial, and lacks {}", sides[1 - side].label, names));
    } else {
      result.add(Stage::kRecipe, kParametersDiffer,
                 fmt::format("only {} trains {}", sides[side].label, names),
                 "Build the same model in both runs, and hand the same parameters to the optimizer.");
    }
  }
}

void note_types(const Types& a, const Types& b, Result& result) {
  const auto listed = [](const Types& t) {
    return fmt::format("{}, {}, {}, {}, {}", name_of(t.compute), name_of(t.accumulate), name_of(t.reduce),
                       name_of(t.master), name_of(t.state));
  };
  if (a == b) return;
  result.notes.insert(
      fmt::format("each run is held to its own types for compute, sums, reduction, masters and state: "
                  "{} in A; {} in B",
                  listed(a), listed(b)));
}

// The groups that hold the same parameter, each with the first such pair.
std::map<std::array<int, 2>, const Pair*> paired_groups(const Pairing& pairing) {
  std::map<std::array<int, 2>, const Pair*> groups;
  for (const Pair& pair : pairing.pairs) {
    if (pair.trained()) groups.try_emplace({pair.places[0].group, pair.places[1].group}, &pair);
  }
  return groups;
}

// Whether `resumed` lists the rates with which `saved` began, though those have moved on.
bool restarts(const Sides& sides, const std::vector<double>& saved, const std::vector<double>& resumed) {
  const auto same = [&](double a, double b) { return same_number(sides, a, b, 0); };
  const auto common = std::min(std::ssize(saved), std::ssize(resumed));
  return common > 0 && !same(saved.front(), saved.back()) &&
         std::equal(saved.begin(), saved.begin() + common, resumed.begin(), same);
}

void add_restart(const Side& resumed, double rate, std::string_view due, Result& result) {
  result.add(Stage::kRecipe, "schedule-reset",
             fmt::format("{} starts the schedule again: its rate is {}, where {}", resumed.label, rate, due),
             "Save the scheduler's state with the checkpoint, and load it after the optimizer's.",
             resumed.label);
}

}  // namespace

void compare_recipes(const Sides& sides, const Pairing& pairing, Result& result) {
  const RunHeader& a = sides[0].header();
  const RunHeader& b = sides[1].header();
  compare_parameter_lists(sides, pairing, result);
  for (std::string& found : disagreements(sides, run_settings(a.recipe), run_settings(b.recipe)))
    result.add(Stage::kRecipe, kSettingDiffers, std::move(found), "Give both runs the same value.");
  if (a.model && b.model) {
    for (const std::string& found : disagreements(sides, model_settings(*a.model), model_settings(*b.model)))
      result.add(Stage::kRecipe, "model-differs", "the model's " + found,
                 "Give both runs the same config.json.");
  }
  std::map<std::string, std::vector<const Pair*>> by_parameter;
  for (const Pair& pair : pairing.pairs) {
    for (const std::string& found :
         disagreements(sides, parameter_settings(a, pair.places[0]), parameter_settings(b, pair.places[1])))
      by_parameter[found].push_back(&pair);
  }
  for (const auto& [found, pairs] : by_parameter) {
    const bool shape = found.starts_with("shape ");
    result.add(Stage::kRecipe, shape ? kParametersDiffer : kSettingDiffers,
               fmt::format("{}, for {}", found, named(pairs.front()->name, pairs.size())),
               shape ? "Build the same model in both runs."
                     : "Give both runs the same value, and sort parameters into groups by the same rule.");
    result.differences.back().finding.parameter = pairs.front()->name;
  }
  note_types(a.recipe.types, b.recipe.types, result);
}

void compare_rates(const Sides& sides, const Pairing& pairing, Result& result) {
  for (const auto& [groups, pair] : paired_groups(pairing)) {
    const std::array lists = {&sides[0].header().rates[groups[0]], &sides[1].header().rates[groups[1]]};
    const std::array rates = {lists[0]->at(sides[0].first + result.step),
                              lists[1]->at(sides[1].first + result.step)};
    // Near the end of a schedule the rate is a small difference of large terms.
    if (same_number(sides, rates[0], rates[1], std::max(rates[0], rates[1])) ||
        same_number(sides, rates[0], rates[1], *std::max_element(lists[0]->begin(), lists[0]->end())))
      continue;
    for (const int side : {0, 1}) {
      if (sides[1 - side].first > 0 && restarts(sides, *lists[1 - side], *lists[side]))
        return add_restart(sides[side], rates[side], fmt::format("{} is due", rates[1 - side]), result);
    }
    for (const int shift : {-1, 1}) {
      const int64_t step = sides[0].first + result.step + shift;
      if (step < 0 || step >= std::ssize(*lists[0]) || !same_number(sides, (*lists[0])[step], rates[1], 0))
        continue;
      return result.add(Stage::kRecipe, causes::kScheduleOffset,
                        fmt::format("lr is {} in A and {} in B, which is A's rate of one step {}", rates[0],
                                    rates[1], shift < 0 ? "before" : "later"),
                        "Step the scheduler once for each update, after the optimizer, in both runs.");
    }
    result.add(
        Stage::kRecipe, kSettingDiffers,
        fmt::format("lr is {} in A and {} in B, for the group of {}", rates[0], rates[1], pair->name),
        "Give both runs the same rate and schedule. Check whether either depends on the rank count or on the "
        "run's length.");
    result.differences.back().finding.parameter = pair->name;
    return;
  }
}

void compare_schedules(const Sides& sides, int resumed, const Pairing& pairing, Result& result) {
  const int saved = 1 - resumed;
  for (const auto& [groups, pair] : paired_groups(pairing)) {
    const std::vector<double>& before = sides[saved].header().rates[groups[saved]];
    const std::vector<double>& after = sides[resumed].header().rates[groups[resumed]];
    if (before.empty() || after.empty() || same_number(sides, before.back(), after.front(), 0)) continue;
    // A decay may be just arriving at the rate that the warm-up left from.
    if (restarts(sides, before, after) &&
        (after.size() > 1 ||
         !same_number(sides, 2 * before.back() - before.end()[-2], after.front(), before.back()))) {
      return add_restart(sides[resumed], after.front(),
                         fmt::format("{} ended at {}", sides[saved].label, before.back()), result);
    }
    return result.miss(
        Stage::kRecipe,
        fmt::format("all else is the same, but the rate goes from {} to {} at the resume, and {} does not "
                    "say which was due; record it for one more step",
                    before.back(), after.front(), sides[saved].label));
  }
}

}  // namespace lockstep::oracles::diff
