#include "common/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "common/error.h"
#include "common/file.h"
#include "common/json.h"
#include "common/safetensors.h"
#include "common/trace_header.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path rank_file(const fs::path& folder, int64_t step, int rank) {
  return folder / fmt::format("step-{}", step) / fmt::format("rank-{}.safetensors", rank);
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw InputError(fmt::format("{}: cannot make this folder: {}", folder.string(), error.message()));
}

// Removes and returns the part of `key` before its first slash.
std::string_view pop_part(std::string_view& key) {
  const std::string_view part = key.substr(0, key.find('/'));
  key.remove_prefix(std::min(part.size() + 1, key.size()));
  return part;
}

class StoredSnapshot final : public Snapshot {
 public:
  StoredSnapshot(std::shared_ptr<const RunHeader> header, std::shared_ptr<const SafetensorsFile> first,
                 std::vector<SafetensorsFile> files)
      : header_(std::move(header)), first_(std::move(first)), files_(std::move(files)) {}

  std::optional<Tensor> find(int rank, const std::string& key) const override {
    if (!files_.at(rank).has(key)) return std::nullopt;
    Tensor tensor = files_[rank].read(key);
    std::string_view name = key;
    const ElementSample* sample = pop_part(name) == "weight" ? header_->sample_of(name) : nullptr;
    return sample == nullptr || tensor.shape() == Shape{sample->count()} ? tensor : sample->gather(tensor);
  }

  std::optional<Tensor> stored_weight(std::string_view name) const override {
    const std::string key = keys::weight(name);
    // A sample of a frozen weight shows that it has not moved, and step 0 has the rest.
    const bool frozen = std::binary_search(header_->frozen.begin(), header_->frozen.end(), name);
    if (frozen && (!files_[0].has(key) || header_->sample_of(name) != nullptr)) return first_->read(key);
    return files_[0].has(key) ? std::optional(files_[0].read(key)) : std::nullopt;
  }

  std::string origin(int rank) const override { return files_.at(rank).path().string(); }

 private:
  std::shared_ptr<const RunHeader> header_;
  std::shared_ptr<const SafetensorsFile> first_;
  std::vector<SafetensorsFile> files_;
};

// Holds one step's files against what the header implies.
class StepCheck {
 public:
  StepCheck(const RunHeader& header, const SafetensorsFile& first, const std::vector<SafetensorsFile>& files)
      : header_(header), files_(files) {
    for (const ParameterGroup& group : header.recipe.groups) {
      for (const ParameterSpec& parameter : group.parameters)
        shapes_.emplace(parameter.name, parameter.shape);
    }
    for (const std::string& name : header.frozen)
      frozen_shapes_.emplace(name, first.entries().at(keys::weight(name)).shape);
    if (header.model) model_parameters_ = header.model->parameters();
  }

  void run(int64_t step) const {
    for (const ParameterGroup& group : header_.recipe.groups) {
      for (const ParameterSpec& parameter : group.parameters) {
        require_values(files_[0], keys::weight(parameter.name), parameter, "trace.json");
      }
    }
    bool has_tokens = false;
    for (const SafetensorsFile& file : files_) {
      for (const auto& entry : file.entries()) {
        check_tensor(file, entry.first);
        has_tokens |= entry.first.starts_with("input_ids/") || entry.first.starts_with("labels/");
      }
      for (const ParameterSpec& parameter : model_parameters_) {
        const std::string key = keys::weight(parameter.name);
        if (file.has(key)) require_values(file, key, parameter, "the model in trace.json");
      }
    }
    if (step == 0 && header_.start_step > 0) require_state();
    if (!has_tokens || !header_.model || step == header_.steps) return;
    for (const SafetensorsFile& file : files_) {
      for (int64_t m = 0; m < header_.micro_batches; ++m) check_tokens(file, m, header_.model->vocab_size);
    }
  }

 private:
  // Only rank 0's weight may be whole if the parameter is sampled.
  void require_values(const SafetensorsFile& file, const std::string& key, const ParameterSpec& parameter,
                      std::string_view shape_source) const {
    const ElementSample* sample = header_.sample_of(parameter.name);
    if (sample == nullptr) return file.require_floats(key, parameter.shape, shape_source);
    const bool whole = &file == files_.data() && key.starts_with("weight/") && file.has(key) &&
                       file.entries().at(key).shape == parameter.shape &&
                       element_count(parameter.shape) >= sample->extent();
    file.require_floats(key, whole ? parameter.shape : Shape{sample->count()}, "\"sampled\" in trace.json");
  }

  void check_tensor(const SafetensorsFile& file, const std::string& key) const {
    std::string_view rest = key;
    const std::string_view kind = pop_part(rest);
    if (kind == "grad" || kind == "loss" || kind == "loss_weight" || kind == "input_ids" ||
        kind == "labels" || kind == "expert_choices" || kind == "expert_drops" || kind == "last_logits" ||
        kind == "attention_mask" || kind == "position_ids" || kind == "document_ids") {
      if (kind != key) check_micro_batch(file, key, pop_part(rest));
    } else if (kind == "state") {
      const std::string_view state = pop_part(rest);
      if (state != keys::kExpAvg && state != keys::kExpAvgSq && state != keys::kMomentum) return;
    }
    if (kind == "loss" || kind == "loss_weight" || key == keys::kGradNorm || key == keys::kSkipped ||
        key == keys::kLossScale) {
      check_scalar(file, key, kind);
    } else if (kind == "weight" || kind == "master" || kind == "state" || kind == "grad" ||
               kind == "reduced_grad") {
      const auto shape = shapes_.find(std::string(rest));
      if (shape != shapes_.end())
        return require_values(file, key, {shape->first, shape->second}, "trace.json");
      const auto frozen = frozen_shapes_.find(std::string(rest));
      if (kind == "weight" && frozen != frozen_shapes_.end())
        return require_values(file, key, {frozen->first, frozen->second}, "step-0");
      // A misnamed gradient would make its parameter look unused, and a right trainer look wrong.
      if (kind.ends_with("grad") && !header_.partial && frozen == frozen_shapes_.end() &&
          !files_[0].has(keys::weight(rest))) {
        file.refuse(key, "belongs to no parameter in trace.json");
      }
    }
  }

  void check_micro_batch(const SafetensorsFile& file, const std::string& key, std::string_view index) const {
    int64_t m = -1;
    std::from_chars(index.data(), index.data() + index.size(), m);
    if (m >= 0 && m < header_.micro_batches && index == std::to_string(m)) return;
    file.refuse(key, fmt::format("names no micro-batch from 0 to {}; see micro_batches in trace.json",
                                 header_.micro_batches - 1));
  }

  static void check_scalar(const SafetensorsFile& file, const std::string& key, std::string_view kind) {
    const Shape& shape = file.entries().at(key).shape;
    if (element_count(shape) != 1)
      file.refuse(key, fmt::format("has shape {}, but must be a scalar", to_string(shape)));
    const double value = file.read(key).item();
    if (kind == "loss_weight" && !(std::isfinite(value) && value >= 0)) {
      file.refuse(key, fmt::format("is {}, but must be finite and at least 0", value));
    }
    if (kind == keys::kSkipped && value != 0 && value != 1)
      file.refuse(key, fmt::format("is {}, but must be 0 or 1", value));
  }

  static void check_tokens(const SafetensorsFile& file, int64_t micro_batch, int64_t vocab_size) {
    const Shape shape = file.read(keys::input_ids(micro_batch)).shape();
    for (const std::string& key : {keys::input_ids(micro_batch), keys::labels(micro_batch)}) {
      const Tensor tokens = file.read(key);
      if (is_float(tokens.dtype()) || shape.size() != 2 || tokens.shape() != shape) {
        file.refuse(
            key,
            fmt::format("is {} {}, but input_ids and labels must be integers of one shape [batch, length]",
                        name_of(tokens.dtype()), to_string(tokens.shape())));
      }
      const bool labels = key.starts_with("labels");
      for (const int64_t id : tokens.values<int64_t>()) {
        if ((id >= 0 && id < vocab_size) || (labels && id == kIgnoredLabel)) continue;
        file.refuse(key, fmt::format("holds token {}, but the model's vocab_size is {}", id, vocab_size));
      }
    }
  }

  // Where unused parameters are skipped, one that has never had a gradient has no state yet.
  void require_state() const {
    std::string missing;
    bool any_present = false;
    for (const ParameterGroup& group : header_.recipe.groups) {
      std::vector<const char*> kinds = {keys::kExpAvg, keys::kExpAvgSq};
      if (group.optimizer == Optimizer::kSgd || group.optimizer == Optimizer::kMuon) {
        kinds.assign(group.momentum == 0 ? 0 : 1, keys::kMomentum);
      }
      for (const ParameterSpec& parameter : group.parameters) {
        for (const char* kind : kinds) {
          const std::string key = keys::state(kind, parameter.name);
          any_present |= files_[0].has(key);
          if (missing.empty() && !files_[0].has(key) && element_count(parameter.shape) > 0) missing = key;
        }
      }
    }
    if (missing.empty() || (any_present && header_.recipe.unused == Recipe::Unused::kSkip)) return;
    files_[0].refuse(missing, "is missing; with start_step above 0, step-0 must hold the optimizer's state");
  }

  const RunHeader& header_;
  const std::vector<SafetensorsFile>& files_;
  std::unordered_map<std::string, Shape> shapes_;
  std::unordered_map<std::string, Shape> frozen_shapes_;
  std::vector<ParameterSpec> model_parameters_;
};

// The weights tell, and not the groups: experts may be frozen.
ExpertForm expert_form_in(const SafetensorsFile& file, const ModelSpec& model) {
  const ModelSpec stacked = model.in_form(ExpertForm::kStacked);
  for (int64_t layer = 0; layer < model.layer_count; ++layer) {
    if (file.has(keys::weight(stacked.expert_matrix(layer, 0, kExpertDown).stored.name)))
      return ExpertForm::kStacked;
  }
  return ExpertForm::kSingle;
}

// Sorted. A weight that is not held in floats, such as a quantised one, is none of lockstep's business.
std::vector<std::string> frozen_in(const SafetensorsFile& file, const Recipe& recipe) {
  std::unordered_set<std::string_view> trained;
  for (const ParameterGroup& group : recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters) trained.insert(parameter.name);
  }
  std::vector<std::string> frozen;
  for (const auto& [key, entry] : file.entries()) {
    std::string_view name = key;
    if (pop_part(name) == "weight" && !trained.contains(name) && entry.dtype && is_float(*entry.dtype))
      frozen.emplace_back(name);
  }
  std::sort(frozen.begin(), frozen.end());
  return frozen;
}

// Returns why the model cannot be computed with its adapters, or nothing.
std::string attach_adapters(const SafetensorsFile& file, const RunHeader& header, ModelSpec& model) {
  std::unordered_set<std::string> linear = {"lm_head.weight"};
  for (const ParameterSpec& parameter : model.parameters()) {
    if (parameter.shape.size() == 2 && parameter.name.starts_with("model.layers.") &&
        !parameter.name.ends_with(".gate.weight"))
      linear.insert(parameter.name);
  }
  for (const auto& [module, scaling] : header.lora) {
    if (!linear.contains(module + ".weight"))
      return fmt::format("lora names {}, which is not one of the model's linear modules", module);
    AdapterSpec adapter = {module, scaling};
    const std::string key = keys::weight(adapter.down_name());
    if (!file.has(key) || file.entries().at(key).shape.size() != 2 || file.entries().at(key).size_bytes == 0)
      return fmt::format("{} was not recorded as a whole matrix", key);
    adapter.rank = file.entries().at(key).shape.front();
    model.adapters.push_back(std::move(adapter));
  }
  return "";
}

// Adds what only the tensors of step 0 tell.
void complete_header(const SafetensorsFile& first, RunHeader& header) {
  header.frozen = frozen_in(first, header.recipe);
  if (!header.model) return;
  if (header.model->has_experts()) header.model->experts.form = expert_form_in(first, *header.model);
  header.model_gap = attach_adapters(first, header, *header.model);
  if (!header.model_gap.empty()) header.model.reset();
}

}  // namespace

TraceReader::TraceReader(fs::path folder) : folder_(std::move(folder)) {
  if (folder_.filename() == "trace.json") folder_ = folder_.parent_path();
  const fs::path file = folder_ / "trace.json";
  RunHeader header = parse_trace_header(read_json_file(file), file.string());
  for (int64_t step = 0; step <= header.steps; ++step) {
    for (int rank = 0; rank < header.world_size; ++rank)
      const InputFile readable(rank_file(folder_, step, rank));
  }
  std::error_code ignored;
  if (const fs::path extra = rank_file(folder_, 0, header.world_size); fs::exists(extra, ignored)) {
    throw InputError(fmt::format("{}: world_size is {}, but there is a {}", file.string(), header.world_size,
                                 extra.string()));
  }
  first_ = std::make_shared<const SafetensorsFile>(rank_file(folder_, 0, 0));
  complete_header(*first_, header);
  header_ = std::make_shared<const RunHeader>(std::move(header));
}

std::unique_ptr<Snapshot> TraceReader::open_step(int64_t step) const {
  LOCKSTEP_CHECK(0 <= step && step <= header_->steps);
  std::vector<SafetensorsFile> files;
  files.reserve(header_->world_size);
  for (int rank = 0; rank < header_->world_size; ++rank) files.emplace_back(rank_file(folder_, step, rank));
  StepCheck(*header_, *first_, files).run(step);
  return std::make_unique<StoredSnapshot>(header_, first_, std::move(files));
}

TraceWriter::TraceWriter(fs::path folder) : folder_(std::move(folder)) {
  make_folder(folder_);
  std::error_code ignored;
  if (!fs::is_empty(folder_, ignored)) {
    throw InputError(fmt::format("{}: not empty; a trace needs a new or empty folder", folder_.string()));
  }
}

void TraceWriter::write_step(int64_t step, int world_size, const MemorySnapshot& snapshot) const {
  make_folder(rank_file(folder_, step, 0).parent_path());
  for (int rank = 0; rank < world_size; ++rank)
    write_safetensors(rank_file(folder_, step, rank), snapshot.tensors(rank));
}

void TraceWriter::write_header(const RunHeader& header) const {
  write_text_file(folder_ / "trace.json", to_json_text(trace_header_json(header)) + "\n");
}

}  // namespace lockstep
