#include "properties/fuzz/miniature.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "common/config/settings.h"
#include "common/json.h"
#include "properties/run.h"

namespace lockstep::properties::fuzz {
namespace {

constexpr int64_t kHeadSize = 4;
constexpr int64_t kVocabulary = 29;  // The middle of the sizes that are drawn.
constexpr int64_t kWindow = 3;
constexpr int64_t kWarmUpSteps = 2;
constexpr int64_t kScheduledSteps = 5;

int64_t parameter_count(const ModelSpec& model, std::string_view prefix = {}) {
  int64_t count = 0;
  for (const ParameterSpec& p : model.parameters())
    count += p.name.starts_with(prefix) ? element_count(p.shape) : 0;
  return count;
}

std::string layer_prefix(int64_t layer) { return fmt::format("model.layers.{}.", layer); }

// Below, equal to or above `small_base`, as `size` is to `base`. That decides which way Muon turns a matrix.
int64_t in_proportion(int64_t size, int64_t base, int64_t small_base) {
  if (size == 0) return 0;
  return size == base ? small_base : size < base ? small_base * 3 / 4 : small_base * 3 / 2;
}

class Shrinker {
 public:
  explicit Shrinker(const UserSetup& setup) : setup_(setup) {}

  Miniature run() {
    if (setup_.model) model_ = parse_model_config(setup_.model->config, setup_.model->config_file.string());
    if (setup_.config) resolve();
    if (setup_.model) {
      make_setup(model_, resolved_, /*sample_length=*/1);  // For its refusals.
      shrink_model();
    }
    if (setup_.config) {
      shrink_batch();
      shrink_schedule();
      raise_rates();
      shrink_loss_scale();
      shrink_extra_parameters();
      shrink_buckets();
    }
    Space space(rows(), base_);
    if (setup_.config) space.keep_only("direction=train");  // A pass must speak for its updates.
    if (setup_.config && !setup_.model) space.keep_only("layers=1|2|3");  // So that no group of it vanishes.
    const Plan& plan = resolved_.plan;
    if (setup_.ranks ||
        plan.expert_parallel_size * plan.weight_parallel_size * plan.sequence_parallel_size > 1)
      space.fix("ranks", setup_.ranks.value_or(plan.ranks));
    if (setup_.precision && !setup_.config) space.keep_only(std::string(name_of(*setup_.precision)));
    return {std::move(space), std::move(changes_)};
  }

 private:
  // `from` is the value in effect, whether or not it is written.
  void change(const std::string& key, const Json::Value& from, const Json::Value& to) {
    if (from == to) return;
    changes_.push_back({key, from, to});
    const size_t dot = key.rfind('.');
    Json::Value& section = at_key(base_, key.substr(0, dot));
    to.isNull() ? section.removeMember(key.substr(dot + 1)) : void(section[key.substr(dot + 1)] = to);
  }

  void change(const std::string& key, const Json::Value& to) {
    change(key, Json::Path(key).resolve(base_), to);
  }

  void cap(const std::string& key, int64_t from, int64_t most) { change(key, from, std::min(from, most)); }

  // A feature is drawn although the user's file has its part; with `values`, from those.
  void vary(std::string_view feature, std::string_view values = {}) { varied_[feature] = values; }

  std::vector<FeatureRow> rows() const {
    std::vector<FeatureRow> rows;
    for (FeatureRow row : feature_rows()) {
      const auto varied = varied_.find(row.name);
      if (varied != varied_.end() && !varied->second.empty()) row.values = varied->second;
      const bool given =
          (row.part == Part::kModel && setup_.model) || (row.part == Part::kConfig && setup_.config);
      const bool lacks_layers =
          setup_.model && model_.layer_count == 0 && row.needs.find("layers") != row.needs.npos;
      const bool keeps_ranks = setup_.ranks && row.name == "resumed_ranks";
      if ((!given || varied != varied_.end()) && !lacks_layers && !keeps_ranks) rows.push_back(row);
    }
    return rows;
  }

  void resolve() {
    ConfigFile config = setup_.config.value();
    const Settings asked = read_settings(config, {.ranks = setup_.ranks, .precision = setup_.precision});
    if (!setup_.model) {
      model_ = {.vocab_size = 1,
                .hidden_size = 2,
                .layer_count = 1,
                .head_count = 1,
                .kv_head_count = 1,
                .head_dim = 2};
      base_["config"] = config.json;
      change("config.lockstep.frozen_parameters", {});  // They name a model that is not here.
      config.json = base_["config"];
    }
    resolved_ = resolve_config(config, model_, {asked.plan.ranks, kMaxSteps, setup_.precision});
    base_["config"] = resolved_.json;
    if (setup_.precision == DType::kF64) base_["precision"] = "fp64";
    for (const ParameterGroup& group : resolved_.recipe.groups) {
      for (const ParameterSpec& parameter : group.parameters) trained_.insert(parameter.name);
    }
    // What the config leaves to its caller is drawn.
    if (asked.batch.micro == 0 && asked.batch.total == 0) vary("micro_batch");
    if (asked.batch.accumulation_open && asked.batch.managed) vary("accumulation", "1:2 2:2 3:1");
    const PrecisionSettings& types = asked.precision;
    if (!types.fp16 && !types.bf16 && !types.parameter && (types.fp16_auto || types.bf16_auto)) {
      vary("precision", !types.fp16_auto   ? "~fp32:1 bf16:1"
                        : !types.bf16_auto ? "~fp32:1 fp16:1"
                                           : "~fp32:1 bf16:1 fp16:1");
    }
    if (types.fp16 || (types.fp16_auto && varied_.contains("precision"))) loss_scaling_ = types.loss_scaling;
    narrow_masters_ = types.narrow_masters;
  }

  // The last layer, after the first one that differs from it in its window, its experts or what is frozen.
  void choose_layers() {
    const auto traits = [&](int64_t layer) {
      const std::string prefix = layer_prefix(layer);
      std::set<std::string> trained;
      for (auto name = trained_.lower_bound(prefix); name != trained_.end() && name->starts_with(prefix);
           ++name)
        trained.insert(name->substr(prefix.size()));
      return std::tuple(model_.window_of(layer), model_.is_sparse(layer), trained);
    };
    const int64_t last = model_.layer_count - 1;
    int64_t first = 0;
    while (first < last && traits(first) == traits(last)) ++first;
    if (last > 0) layers_.push_back(first == last ? 0 : first);
    if (last >= 0) layers_.push_back(last);
  }

  void shrink_model() {
    base_["model"] = setup_.model.value().config;
    choose_layers();
    const int64_t kv_heads = std::min<int64_t>(model_.kv_head_count, 2);
    const int64_t heads = kv_heads * std::min<int64_t>(model_.head_count / model_.kv_head_count, 2);
    const int64_t hidden =
        in_proportion(model_.hidden_size, model_.head_count * model_.head_dim, heads * kHeadSize);
    change("model.num_hidden_layers", model_.layer_count, std::ssize(layers_));
    change("model.hidden_size", model_.hidden_size, hidden);
    change("model.intermediate_size", model_.intermediate_size,
           in_proportion(model_.intermediate_size, model_.hidden_size, hidden));
    change("model.num_attention_heads", model_.head_count, heads);
    change("model.num_key_value_heads", model_.kv_head_count, kv_heads);
    change("model.head_dim", model_.head_dim, kHeadSize);
    base_["model"]["num_key_value_heads"] = kv_heads;
    base_["model"]["head_dim"] = kHeadSize;
    base_["model"]["vocab_size"] = kVocabulary;
    vary("vocabulary", "25,26,27,28:1 29,30,31,32,33:1");
    if (model_.pad_token_id) change("model.pad_token_id", 0);
    // A small layer needs larger weights for its outputs to be as large.
    change("model.initializer_range", model_.initializer_range, 0.25);
    if (model_.sliding_windows.empty()) {
      base_["model"].removeMember("layer_types");
    } else {
      Json::Value& types = base_["model"]["layer_types"] = Json::arrayValue;
      for (const int64_t layer : layers_)
        types.append(model_.window_of(layer) > 0 ? "sliding_attention" : "full_attention");
      cap("model.sliding_window",
          *std::max_element(model_.sliding_windows.begin(), model_.sliding_windows.end()), kWindow);
    }
    if (model_.has_experts()) shrink_experts(hidden);
    small_ = parse_model_config(base_["model"], "the shrunk model");
  }

  // Experts stay more than a token takes, and divide among the ranks only if they did.
  void shrink_experts(int64_t hidden) {
    constexpr int64_t kFewestExperts = 4;
    const ExpertSpec& experts = model_.experts;
    const int64_t positions = resolved_.plan.expert_parallel_size;
    const int64_t even = (kFewestExperts + positions - 1) / positions * positions;
    base_["model"].removeMember("num_experts");
    base_["model"]["num_local_experts"] = experts.count;
    cap("model.num_local_experts", experts.count, even + (experts.count % positions == 0 ? 0 : 1));
    cap("model.num_experts_per_tok", experts.per_token, 2);
    if (model_.model_type == "mixtral") return;
    change("model.moe_intermediate_size", experts.width,
           in_proportion(experts.width, model_.hidden_size, hidden));
    base_["model"]["decoder_sparse_step"] = 1;
    Json::Value& dense = base_["model"]["mlp_only_layers"] = Json::arrayValue;
    for (int layer = 0; layer < std::ssize(layers_); ++layer) {
      if (!model_.is_sparse(layers_[layer])) dense.append(layer);
    }
  }

  std::string original_name(const std::string& name) const {
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      const std::string prefix = layer_prefix(static_cast<int64_t>(layer));
      if (name.starts_with(prefix)) return layer_prefix(layers_[layer]) + name.substr(prefix.size());
    }
    return name;
  }

  // Three micro-batches have a first, a middle and a last.
  void shrink_batch() {
    const Plan& plan = resolved_.plan;
    for (const char* key : {"train_batch_size", "data_parallel_size"}) base_["config"].removeMember(key);
    cap("config.train_micro_batch_size_per_gpu", plan.micro_batch_size, 2);
    cap("config.gradient_accumulation_steps", plan.micro_batches, 3);
    cap("config.lockstep.token_chunk_size", plan.token_chunk_size, 3);
    cap("config.lockstep.fpdt_chunk_size", plan.fpdt_chunk_size, 2);
  }

  void shrink_schedule() {
    const Schedule& schedule = resolved_.recipe.schedule;
    if (schedule.kind == Schedule::Kind::kConstant) return;
    cap("config.scheduler.params.warmup_num_steps", schedule.warmup_steps, kWarmUpSteps);
    if (schedule.kind != Schedule::Kind::kWarmup)
      cap("config.scheduler.params.total_num_steps", schedule.total_steps, kScheduledSteps);
    vary("steps", "4:1 5:2 6,7:1");
  }

  // All by one factor, until the largest moves the weights far enough to be judged.
  void raise_rates() {
    const Recipe& recipe = resolved_.recipe;
    const bool ramps = recipe.schedule.kind == Schedule::Kind::kWarmup ||
                       recipe.schedule.kind == Schedule::Kind::kWarmupDecay;
    double largest = 0;
    for (const ParameterGroup& group : recipe.groups)
      largest = std::max(largest, ramps ? group.warmup_max_lr : group.lr);
    const double wanted = narrow_masters_ || recipe.groups.front().optimizer == Optimizer::kSgd ? 0.1 : 0.001;
    if (largest == 0 || largest >= wanted) return;
    const double factor = std::pow(10, std::ceil(std::log10(wanted / largest)));
    const auto raise = [&](const char* key, double ParameterGroup::*rate) {
      Json::Value from = Json::arrayValue;
      Json::Value to = Json::arrayValue;
      for (const ParameterGroup& group : recipe.groups) {
        from.append(group.*rate);
        to.append(group.*rate * factor);
      }
      change(key, from.size() == 1 ? from[0] : from, to.size() == 1 ? to[0] : to);
    };
    if (ramps) {
      raise("config.scheduler.params.warmup_min_lr", &ParameterGroup::warmup_min_lr);
      raise("config.scheduler.params.warmup_max_lr", &ParameterGroup::warmup_max_lr);
      return;
    }
    const bool muon = to_lower(resolved_.json["optimizer"]["type"].asString()) == "muon";
    for (const ParameterGroup& group : recipe.groups) {
      const char* key = !muon ? "lr" : group.optimizer == Optimizer::kMuon ? "muon_lr" : "adam_lr";
      change(std::string("config.optimizer.params.") + key, group.lr, group.lr * factor);
    }
  }

  // Where gradients overflow depends on the model and the batch, so the scale itself is drawn.
  void shrink_loss_scale() {
    if (!loss_scaling_) return;
    vary("loss_scale", loss_scaling_->dynamic ? "dynamic:1 overflowing:1" : "fixed:1");
    if (!loss_scaling_->dynamic) return;
    cap("config.fp16.loss_scale_window", loss_scaling_->window, 2);
    cap("config.fp16.hysteresis", loss_scaling_->hysteresis, 3);
    change("config.fp16.min_loss_scale", loss_scaling_->minimum, std::min(loss_scaling_->minimum, 1.0));
  }

  void shrink_extra_parameters() {
    constexpr int64_t kMostAxes = 3;
    const Json::Value& asked = std::as_const(resolved_.json)["lockstep"];
    Json::Value unused;
    Json::Value frozen;
    for (const std::string& name : asked["unused_parameters"].getMemberNames()) {
      Shape shape = Field(asked["unused_parameters"][name], name).shape();
      shape.resize(std::min(std::ssize(shape), kMostAxes));
      for (int64_t& extent : shape) extent = std::min(extent, kHeadSize);
      if (trained_.contains(name)) unused[name] = to_json_list(shape);
    }
    change("config.lockstep.unused_parameters", unused);
    if (!setup_.model) return;
    for (const ParameterSpec& parameter : small_.parameters()) {
      if (!trained_.contains(original_name(parameter.name))) frozen.append(parameter.name);
    }
    change("config.lockstep.frozen_parameters", frozen);
  }

  void shrink_buckets() {
    const Plan& plan = resolved_.plan;
    if (!setup_.model) {  // How many buckets they make is not known.
      vary("reduce_bucket");
      if (plan.stage > 0) vary("gather_bucket");
      if (plan.stage == 3) vary("persistence"), vary("prefetch");
      return;
    }
    const std::string zero = "config.zero_optimization.";
    change(zero + "reduce_bucket_size", plan.reduce_bucket_size, bucket_size(plan.reduce_bucket_size));
    if (plan.stage > 0)
      change(zero + "allgather_bucket_size", plan.allgather_bucket_size,
             bucket_size(plan.allgather_bucket_size));
    if (plan.stage < 3) return;
    change(zero + "stage3_prefetch_bucket_size", plan.prefetch_bucket_size,
           bucket_size(plan.prefetch_bucket_size));
    change(zero + "stage3_param_persistence_threshold", plan.persistence_threshold, persistence_threshold());
  }

  // It makes as many buckets as before, up to 8. Past that, it holds the same share of a layer.
  int64_t bucket_size(int64_t size) const {
    constexpr double kManyBuckets = 8;
    const auto whole = static_cast<double>(parameter_count(small_));
    const auto scaled = [&](std::string_view prefix) {
      return static_cast<double>(size) * static_cast<double>(parameter_count(small_, prefix)) /
             static_cast<double>(std::max<int64_t>(parameter_count(model_, prefix), 1));
    };
    if (size >= parameter_count(model_)) return std::max(size, 2 * parameter_count(small_));
    return std::llround(std::max(scaled(""), std::min(scaled(layer_prefix(0)), whole / kManyBuckets)));
  }

  // The same tensors stay whole on every rank.
  int64_t persistence_threshold() const {
    const int64_t threshold = resolved_.plan.persistence_threshold;
    std::set<std::string> whole;
    for (const ParameterSpec& parameter : model_.parameters()) {
      if (element_count(parameter.shape) <= threshold) whole.insert(parameter.name);
    }
    if (whole.size() == model_.parameters().size()) return std::max(threshold, parameter_count(small_));
    int64_t largest = 0;
    for (const ParameterSpec& parameter : small_.parameters()) {
      if (whole.contains(parameter.name)) largest = std::max(largest, element_count(parameter.shape));
    }
    return largest;
  }

  const UserSetup& setup_;
  ModelSpec model_;  // The user's, or a stand-in.
  ModelSpec small_;
  ResolvedConfig resolved_;
  std::set<std::string> trained_;
  std::optional<LossScaling> loss_scaling_;  // If any case is in fp16.
  bool narrow_masters_ = false;
  std::vector<int64_t> layers_;  // Those of the user's model that are kept.
  std::map<std::string_view, std::string_view> varied_;
  Json::Value base_ = Json::objectValue;
  std::vector<Miniature::Change> changes_;
};

}  // namespace

Miniature make_miniature(const UserSetup& setup) { return Shrinker(setup).run(); }

}  // namespace lockstep::properties::fuzz
