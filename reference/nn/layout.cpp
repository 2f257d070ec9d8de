#include "reference/nn/layout.h"

#include <string>
#include <string_view>
#include <unordered_map>

namespace lockstep::reference::nn {
namespace {

using Positions = std::unordered_map<std::string_view, int>;

Positions positions_of(const std::vector<ParameterSpec>& parameters) {
  Positions positions(parameters.size());
  for (int i = 0; i < std::ssize(parameters); ++i) positions.emplace(parameters[i].name, i);
  return positions;
}

// Of the linear module that has this weight.
AdapterLayout find_adapter(const ModelSpec& spec, std::string_view weight, const Positions& positions) {
  for (const AdapterSpec& adapter : spec.adapters) {
    if (weight.substr(0, weight.rfind('.')) == adapter.module)
      return {positions.at(adapter.down_name()), positions.at(adapter.up_name()), adapter.scaling};
  }
  return {};
}

ExpertsLayout find_experts(const ModelSpec& single, int64_t layer, const Positions& positions) {
  ExpertsLayout layout{layer, {positions.at(single.router(layer).name), kAbsent}};
  for (int64_t expert = 0; expert < single.experts.count; ++expert) {
    const auto find = [&](ExpertMatrix matrix) {
      const std::string name = single.expert_matrix(layer, expert, matrix).stored.name;
      return LinearLayout{positions.at(name), kAbsent, find_adapter(single, name, positions)};
    };
    layout.experts.push_back({find(kExpertGate), find(kExpertUp), find(kExpertDown)});
  }
  return layout;
}

void place_in_stacks(const ModelSpec& stacked, Layout& layout) {
  const std::vector<ParameterSpec> stored = stacked.parameters();
  const Positions positions = positions_of(stored);
  for (size_t i = 0; i < layout.parameters.size(); ++i) {
    const auto found = positions.find(layout.parameters[i].name);
    if (found != positions.end()) layout.places[i] = {found->second};
  }
  const int64_t count = stacked.experts.count;
  for (const LayerLayout& layer : layout.layers) {
    if (!layer.experts) continue;
    const ExpertsLayout& sparse = *layer.experts;
    layout.places[sparse.router.weight] = {positions.at(stacked.router(sparse.layer).name)};
    for (int64_t expert = 0; expert < count; ++expert) {
      const auto place = [&](const LinearLayout& linear, ExpertMatrix matrix, int64_t parts) {
        const StoredPlace at = stacked.expert_matrix(sparse.layer, expert, matrix);
        layout.places[linear.weight] = {positions.at(at.stored.name), at.offset, parts};
      };
      place(sparse.experts[expert].gate, kExpertGate, 2 * count);
      place(sparse.experts[expert].up, kExpertUp, 2 * count);
      place(sparse.experts[expert].down, kExpertDown, count);
    }
  }
}

}  // namespace

Layout::Layout(const ModelSpec& spec) {
  const ModelSpec single = spec.in_form(ExpertForm::kSingle);
  parameters = single.parameters();
  const Positions positions = positions_of(parameters);
  std::string prefix;
  std::string name;
  const auto find = [&](std::string_view module, std::string_view kind = ".weight") {
    const auto found = positions.find(name.assign(prefix).append(module).append(kind));
    return found == positions.end() ? kAbsent : found->second;
  };
  const auto linear = [&](std::string_view module) {
    LinearLayout layout{find(module), find(module, ".bias")};
    if (layout.weight != kAbsent)
      layout.adapter = find_adapter(spec, parameters[layout.weight].name, positions);
    return layout;
  };

  embedding = find("model.embed_tokens");
  final_norm = find("model.norm");
  head = spec.tied_head ? embedding : find("lm_head");
  head_adapter = find_adapter(spec, "lm_head.weight", positions);
  for (int64_t layer = 0; layer < spec.layer_count; ++layer) {
    prefix = "model.layers." + std::to_string(layer) + ".";
    layers.push_back(
        {.attention_norm = find("input_layernorm"),
         .attention = {.query = linear("self_attn.q_proj"),
                       .key = linear("self_attn.k_proj"),
                       .value = linear("self_attn.v_proj"),
                       .output = linear("self_attn.o_proj"),
                       .query_norm = find("self_attn.q_norm"),
                       .key_norm = find("self_attn.k_norm"),
                       .window = spec.window_of(layer)},
         .feed_forward_norm = find("post_attention_layernorm"),
         .feed_forward = {linear("mlp.gate_proj"), linear("mlp.up_proj"), linear("mlp.down_proj")}});
    if (spec.is_sparse(layer)) layers.back().experts = find_experts(single, layer, positions);
  }
  for (int i = 0; i < std::ssize(parameters); ++i) places.push_back({i});
  if (spec.experts.form == ExpertForm::kStacked) place_in_stacks(spec, *this);
}

}  // namespace lockstep::reference::nn
