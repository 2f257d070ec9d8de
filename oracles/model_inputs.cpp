#include "oracles/model_inputs.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_map>

#include "common/error.h"
#include "oracles/model_digest.h"

namespace lockstep::oracles {
namespace {

std::vector<int64_t> read_tokens(const Tensor& tensor, const std::string& key, const std::string& origin,
                                 int64_t vocab_size, bool may_be_ignored) {
  if (is_float(tensor.dtype()) || tensor.shape().size() != 2) {
    throw InputError(fmt::format("{}: {} is {} {}; record it as int64 [batch, length]", origin, key,
                                 name_of(tensor.dtype()), to_string(tensor.shape())));
  }
  std::vector<int64_t> tokens = tensor.values<int64_t>();
  for (const int64_t token : tokens) {
    if ((0 <= token && token < vocab_size) || (may_be_ignored && token == kIgnoredLabel)) continue;
    throw InputError(fmt::format(
        "{}: {} holds {}, but the model's vocab_size is {}; record the config of the model that ran{}",
        origin, key, token, vocab_size, may_be_ignored ? ", and mark ignored labels with -100" : ""));
  }
  return tokens;
}

std::optional<Tensor> find_scalar(const Snapshot& snapshot, int rank, const std::string& key) {
  std::optional<Tensor> tensor = snapshot.find(rank, key);
  if (tensor && tensor->count() != 1) {
    throw InputError(fmt::format("{}: {} has shape {}; record it as a scalar", snapshot.origin(rank), key,
                                 to_string(tensor->shape())));
  }
  return tensor;
}

// Empty if it was not recorded.
std::vector<int64_t> read_integers(const Snapshot& snapshot, int rank, const std::string& key,
                                   const Shape& shape, std::string_view meaning) {
  const std::optional<Tensor> tensor = snapshot.find(rank, key);
  if (!tensor) return {};
  if (is_float(tensor->dtype()) || tensor->shape() != shape) {
    throw InputError(fmt::format("{}: {} is {} {}; record it as int64 {}: {}", snapshot.origin(rank), key,
                                 name_of(tensor->dtype()), to_string(tensor->shape()), to_string(shape),
                                 meaning));
  }
  return tensor->values<int64_t>();
}

// The first choice that names no expert, or one that its token already has.
std::optional<int64_t> find_impossible(const std::vector<int64_t>& choices, const ExpertSpec& experts) {
  for (int64_t i = 0; i < std::ssize(choices); ++i) {
    const auto end = choices.begin() + i;
    if (*end < 0 || *end >= experts.count || std::find(end - i % experts.per_token, end, *end) != end)
      return i;
  }
  return std::nullopt;
}

void read_routings(const Snapshot& snapshot, const ModelSpec& model, RecordedMicroBatch& batch) {
  const Shape shape = {std::ssize(batch.tokens.ids), model.experts.per_token};
  batch.tokens.routings.resize(model.experts.layers.size());
  for (int64_t layer = 0; layer < model.layer_count; ++layer) {
    if (!model.is_sparse(layer)) continue;
    const std::string choices_key = keys::expert_choices(batch.index, layer);
    const std::string drops_key = keys::expert_drops(batch.index, layer);
    constexpr std::string_view kMeaning = "each token, and each of its experts";
    reference::Routing routing{read_integers(snapshot, batch.rank, choices_key, shape, kMeaning),
                               read_integers(snapshot, batch.rank, drops_key, shape, kMeaning)};
    if (routing.drops.size() > routing.choices.size()) {
      throw InputError(fmt::format("{}: {} means nothing without {}; record both",
                                   snapshot.origin(batch.rank), drops_key, choices_key));
    }
    if (const std::optional<int64_t> i = find_impossible(routing.choices, model.experts)) {
      batch.impossible_choice =
          fmt::format("in layer {}, token {} went to expert {}, which it already had or the model lacks",
                      layer, *i / model.experts.per_token, routing.choices[*i]);
    } else {
      batch.tokens.routings[layer] = std::move(routing);
    }
  }
}

// Leaves out what says no more than its absence would, so that diagnosis need not try to ignore it.
void read_arrangement(const Snapshot& snapshot, const Shape& shape, RecordedMicroBatch& batch) {
  reference::TokenBatch& tokens = batch.tokens;
  const auto read = [&](const std::string& key, const auto& is_default) {
    std::vector<int64_t> values =
        read_integers(snapshot, batch.rank, key, shape, "one for each of input_ids");
    for (int64_t row = 0; row < std::ssize(values); ++row) {
      if (!is_default(values, row)) return values;
    }
    return std::vector<int64_t>();
  };
  const std::string mask_key = keys::attention_mask(batch.index);
  tokens.mask = read(mask_key, [](const auto& mask, int64_t row) { return mask[row] == 1; });
  tokens.positions = read(keys::position_ids(batch.index),
                          [&](const auto& ids, int64_t row) { return ids[row] == row % tokens.length; });
  tokens.documents = read(keys::document_ids(batch.index), [&](const auto& ids, int64_t row) {
    return ids[row] == ids[row - row % tokens.length];
  });
  for (const int64_t value : tokens.mask) {
    if (value == 0 || value == 1) continue;
    throw InputError(fmt::format("{}: {} holds {}, but must be 0 or 1; record packed documents as {}",
                                 snapshot.origin(batch.rank), mask_key, value,
                                 keys::document_ids(batch.index)));
  }
}

// Empty if the tokens were not recorded.
std::optional<RecordedMicroBatch> read_micro_batch(const Snapshot& snapshot, int rank, int64_t index,
                                                   const ModelSpec& model) {
  const int64_t vocab_size = model.vocab_size;
  const std::string ids_key = keys::input_ids(index);
  const std::string labels_key = keys::labels(index);
  const std::optional<Tensor> ids = snapshot.find(rank, ids_key);
  const std::optional<Tensor> labels = snapshot.find(rank, labels_key);
  if (!ids || !labels) return std::nullopt;
  const std::string origin = snapshot.origin(rank);
  RecordedMicroBatch batch{.rank = rank, .index = index};
  batch.tokens.ids = read_tokens(*ids, ids_key, origin, vocab_size, false);
  batch.tokens.labels = read_tokens(*labels, labels_key, origin, vocab_size, true);
  if (labels->shape() != ids->shape()) {
    throw InputError(fmt::format("{}: {} has shape {} and {} has {}; record the labels unshifted", origin,
                                 labels_key, to_string(labels->shape()), ids_key, to_string(ids->shape())));
  }
  batch.tokens.length = ids->shape().back();
  batch.label_count = std::ssize(batch.tokens.labelled_rows());
  batch.loss = find_scalar(snapshot, rank, keys::loss(index));
  batch.loss_weight = find_scalar(snapshot, rank, keys::loss_weight(index));
  batch.last_logits =
      find_shaped(snapshot, rank, keys::last_logits(index), {ids->shape().front(), vocab_size});
  read_arrangement(snapshot, ids->shape(), batch);
  read_routings(snapshot, model, batch);
  return batch;
}

void sort_group_parameters(const Recipe& recipe, ModelInputs& inputs) {
  std::unordered_map<std::string_view, int> positions(inputs.parameters.size());
  for (int i = 0; i < std::ssize(inputs.parameters); ++i) positions.emplace(inputs.parameters[i].name, i);
  for (const ParameterGroup& group : recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters) {
      const auto found = positions.find(parameter.name);
      if (found == positions.end()) {
        inputs.foreign.push_back(parameter.name);
      } else {
        inputs.trained.push_back(found->second);
      }
    }
  }
  std::sort(inputs.trained.begin(), inputs.trained.end());
}

bool holds_only_reduced_gradients(const Snapshot& snapshot, const ModelInputs& inputs) {
  bool reduced = false;
  for (const int position : inputs.trained) {
    const std::string& name = inputs.parameters[position].name;
    for (const RecordedMicroBatch& batch : inputs.micro_batches) {
      if (snapshot.find(batch.rank, keys::grad(batch.index, name))) return false;
    }
    reduced = reduced || snapshot.find(0, keys::reduced_grad(name));
  }
  return reduced;
}

// Without labels only a balancing loss is left. If that weighs nothing, a trainer may skip its backward.
bool has_gradient(const Snapshot& snapshot, const ModelSpec& model, const RecordedMicroBatch& batch) {
  if (batch.label_count > 0) return true;
  if (!model.has_experts() || model.experts.balancing_weight == 0) return false;
  if (batch.weight() > 0) return true;
  for (const ParameterSpec& parameter : model.parameters()) {
    const std::optional<Tensor> gradient = snapshot.find(batch.rank, keys::grad(batch.index, parameter.name));
    if (gradient && sum_of_squares(gradient->values()) > 0) return true;
  }
  return false;
}

std::optional<double> read_loss_scale(const RunHeader& header, const Snapshot& snapshot) {
  if (const std::optional<Tensor> recorded = find_scalar(snapshot, 0, keys::kLossScale)) {
    const double scale = recorded->item();
    if (std::isfinite(scale) && scale > 0) return scale;
    throw InputError(
        fmt::format("{}: {} is {}; record the positive factor that backward used, or leave it out",
                    snapshot.origin(0), keys::kLossScale, scale));
  }
  const LossScaling& scaling = header.recipe.loss_scaling;
  if (header.loss_scaling_stated && !scaling.dynamic) return scaling.initial;
  return std::nullopt;
}

void require_shape(const Tensor& tensor, const Shape& shape, const std::string& key, const Snapshot& snapshot,
                   int rank) {
  if (tensor.shape() == shape && is_float(tensor.dtype())) return;
  throw InputError(fmt::format(
      "{}: {} is {} {}, but the model has floats {}; record the config of the model that ran",
      snapshot.origin(rank), key, name_of(tensor.dtype()), to_string(tensor.shape()), to_string(shape)));
}

// Returns why the weights do not make a model, or nothing.
std::string read_parameters(const RunHeader& header, const Snapshot& snapshot, ModelInputs& inputs) {
  for (const ParameterSpec& parameter : inputs.parameters) {
    const std::string key = keys::weight(parameter.name);
    const ElementSample* sample = header.sample_of(parameter.name);
    const std::optional<Tensor> weight = snapshot.stored_weight(parameter.name);
    if (!weight) return fmt::format("{} was not recorded", key);
    if (sample != nullptr && weight->shape() != parameter.shape)
      return fmt::format("only a sample of {} was recorded; the model needs all weights whole", key);
    require_shape(*weight, parameter.shape, key, snapshot, 0);
    inputs.element_count += weight->count();
    inputs.samples.push_back(sample);
    inputs.recorded.push_back({parameter.name, sample != nullptr ? Shape{sample->count()} : parameter.shape});
  }
  return "";
}

}  // namespace

std::optional<Tensor> find_shaped(const Snapshot& snapshot, int rank, const std::string& key,
                                  const Shape& shape) {
  std::optional<Tensor> tensor = snapshot.find(rank, key);
  if (tensor) require_shape(*tensor, shape, key, snapshot, rank);
  return tensor;
}

ModelInputs read_model_inputs(const RunHeader& header, const Snapshot& snapshot) {
  if (!header.model) return {header.model_gap.empty() ? "the record names no model" : header.model_gap};
  if (header.partial) return {"the record is partial, so it lacks some of the model's weights"};
  ModelInputs inputs{.parameters = header.model->parameters()};
  if (const std::string gap = read_parameters(header, snapshot, inputs); !gap.empty()) return {gap};
  for (int rank = 0; rank < header.world_size; ++rank) {
    for (int64_t index = 0; index < header.micro_batches; ++index) {
      std::optional<RecordedMicroBatch> batch = read_micro_batch(snapshot, rank, index, *header.model);
      if (!batch) {
        return {fmt::format("rank {} did not record both {} and {}", rank, keys::input_ids(index),
                            keys::labels(index))};
      }
      batch->has_gradient = !batch->tokens.ids.empty() && has_gradient(snapshot, *header.model, *batch);
      inputs.label_count += batch->label_count;
      inputs.total_weight += batch->weight();
      inputs.micro_batches.push_back(std::move(*batch));
    }
  }
  sort_group_parameters(header.recipe, inputs);
  inputs.reduced_only = holds_only_reduced_gradients(snapshot, inputs);
  inputs.splits_samples =
      inputs.reduced_only && std::any_of(inputs.micro_batches.begin(), inputs.micro_batches.end(),
                                         [](const auto& batch) { return batch.tokens.ids.empty(); });
  inputs.loss_scale = read_loss_scale(header, snapshot);
  const std::optional<Tensor> norm = find_scalar(snapshot, 0, keys::kGradNorm);
  if (!header.sampled.empty() && norm && std::isfinite(norm->item())) inputs.grad_norm = norm;
  return inputs;
}

}  // namespace lockstep::oracles
