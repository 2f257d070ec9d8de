#include "properties/subjects/request.h"

#include "common/json.h"
#include "common/safetensors.h"
#include "common/trace_header.h"
#include "reference/schedule.h"

namespace lockstep::properties::subjects {
namespace {

using Tensors = std::unordered_map<std::string, Tensor>;

Json::Value recipe_of(const Run& run) {
  RunHeader header = run.header();
  for (const ParameterGroup& group : header.recipe.groups) {
    std::vector<double>& rates = header.rates.emplace_back();
    for (int64_t update = 1; update <= header.steps; ++update)
      rates.push_back(reference::scheduled_rate(header.recipe.schedule, group, update));
  }
  Json::Value json = trace_header_json(header);
  json.removeMember("producer");
  return json;
}

Tensors weights_of(const Run& run) {
  std::vector<ParameterSpec> parameters = run.setup().model.parameters();
  for (const ParameterGroup& group : run.setup().recipe.groups)
    parameters.insert(parameters.end(), group.parameters.begin(), group.parameters.end());
  Tensors tensors;
  for (const ParameterSpec& parameter : parameters) {
    if (tensors.contains(parameter.name)) continue;
    const Tensor flat = run.job().weights.read(parameter, 0, element_count(parameter.shape));
    tensors[parameter.name] = Tensor::from(flat.values(), parameter.shape, DType::kF32);
  }
  return tensors;
}

// The engine deals samples out in this same order.
Tensors batches_of(const Run& run) {
  const Plan& plan = run.setup().plan;
  const SampleSource& samples = run.job().samples;
  const int64_t length = samples.length();
  const Shape shape = {run.spec().shape.steps, plan.micro_batches, plan.data_ranks(), plan.micro_batch_size,
                       length};
  std::vector<int64_t> ids(element_count(shape));
  std::vector<int64_t> labels(ids.size());
  for (int64_t sample = 0; sample * length < std::ssize(ids); ++sample) {
    samples.read(sample, std::span(ids).subspan(sample * length, length),
                 std::span(labels).subspan(sample * length, length));
  }
  return {{"input_ids", Tensor::from(ids, shape)}, {"labels", Tensor::from(labels, shape)}};
}

}  // namespace

void write_request(const Run& run, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  write_text_file(folder / "case.json", to_json_text(to_json(run.spec())));
  write_text_file(folder / "recipe.json", to_json_text(recipe_of(run)));
  write_safetensors(folder / "weights.safetensors", weights_of(run));
  write_safetensors(folder / "batches.safetensors", batches_of(run));
}

}  // namespace lockstep::properties::subjects
