#include "common/model_spec.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "common/error.h"

namespace lockstep {
namespace {

// Mixtral's files keep the names of its first release.
bool has_old_names(const ModelSpec& model) {
  return model.model_type == "mixtral" && model.experts.form == ExpertForm::kSingle;
}

std::string sparse_prefix(const ModelSpec& model, int64_t layer) {
  return fmt::format("model.layers.{}.{}", layer, has_old_names(model) ? "block_sparse_moe" : "mlp");
}

void add_sparse_block(const ModelSpec& model, int64_t layer, std::vector<ParameterSpec>& parameters) {
  const bool router_first = model.model_type == "mixtral";
  if (router_first) parameters.push_back(model.router(layer));
  for (int64_t expert = 0; expert < model.experts.count; ++expert) {
    for (const ExpertMatrix matrix : {kExpertGate, kExpertUp, kExpertDown}) {
      const bool stacked = model.experts.form == ExpertForm::kStacked;
      if (!stacked || matrix != kExpertUp)
        parameters.push_back(model.expert_matrix(layer, expert, matrix).stored);
    }
    if (model.experts.form == ExpertForm::kStacked) break;
  }
  if (!router_first) parameters.push_back(model.router(layer));
}

void add_adapters(const ModelSpec& model, std::vector<ParameterSpec>& parameters) {
  for (const AdapterSpec& adapter : model.adapters) {
    const bool tied = model.tied_head && adapter.module == "lm_head";
    const std::string name = tied ? parameters.front().name : adapter.module + ".weight";
    const auto base = std::find_if(parameters.begin(), parameters.end(),
                                   [&](const ParameterSpec& parameter) { return parameter.name == name; });
    LOCKSTEP_CHECK(base != parameters.end() && base->shape.size() == 2);
    const Shape shape = base->shape;
    parameters.push_back({adapter.down_name(), {adapter.rank, shape[1]}});
    parameters.push_back({adapter.up_name(), {shape[0], adapter.rank}});
  }
}

}  // namespace

ParameterSpec ModelSpec::router(int64_t layer) const {
  return {sparse_prefix(*this, layer) + ".gate.weight", {experts.count, hidden_size}};
}

StoredPlace ModelSpec::expert_matrix(int64_t layer, int64_t expert, ExpertMatrix matrix) const {
  const std::string prefix = sparse_prefix(*this, layer) + ".experts.";
  const int64_t width = experts.width;
  if (experts.form == ExpertForm::kSingle) {
    const auto names =
        has_old_names(*this) ? std::array{"w1", "w3", "w2"} : std::array{"gate_proj", "up_proj", "down_proj"};
    return {{fmt::format("{}{}.{}.weight", prefix, expert, names.at(matrix)),
             matrix == kExpertDown ? Shape{hidden_size, width} : Shape{width, hidden_size}}};
  }
  const int64_t size = width * hidden_size;
  if (matrix == kExpertDown)
    return {{prefix + "down_proj", {experts.count, hidden_size, width}}, expert * size};
  return {{prefix + "gate_up_proj", {experts.count, 2 * width, hidden_size}}, (2 * expert + matrix) * size};
}

ModelSpec ModelSpec::in_form(ExpertForm form) const {
  ModelSpec model = *this;
  model.experts.form = form;
  return model;
}

std::vector<ParameterSpec> ModelSpec::parameters() const {
  std::vector<ParameterSpec> result = {{"model.embed_tokens.weight", {vocab_size, hidden_size}}};
  for (int64_t layer = 0; layer < layer_count; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    const auto linear = [&](const std::string& name, int64_t out, int64_t in, bool bias) {
      result.push_back({prefix + name + ".weight", {out, in}});
      if (bias) result.push_back({prefix + name + ".bias", {out}});
    };
    linear("self_attn.q_proj", head_count * head_dim, hidden_size, qkv_bias);
    linear("self_attn.k_proj", kv_head_count * head_dim, hidden_size, qkv_bias);
    linear("self_attn.v_proj", kv_head_count * head_dim, hidden_size, qkv_bias);
    linear("self_attn.o_proj", hidden_size, head_count * head_dim, output_bias);
    if (qk_norm) {
      result.push_back({prefix + "self_attn.q_norm.weight", {head_dim}});
      result.push_back({prefix + "self_attn.k_norm.weight", {head_dim}});
    }
    if (is_sparse(layer)) {
      add_sparse_block(*this, layer, result);
    } else {
      linear("mlp.gate_proj", intermediate_size, hidden_size, mlp_bias);
      linear("mlp.up_proj", intermediate_size, hidden_size, mlp_bias);
      linear("mlp.down_proj", hidden_size, intermediate_size, mlp_bias);
    }
    result.push_back({prefix + "input_layernorm.weight", {hidden_size}});
    result.push_back({prefix + "post_attention_layernorm.weight", {hidden_size}});
  }
  result.push_back({"model.norm.weight", {hidden_size}});
  if (!tied_head) result.push_back({"lm_head.weight", {vocab_size, hidden_size}});
  add_adapters(*this, result);
  return result;
}

}  // namespace lockstep
