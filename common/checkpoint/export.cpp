#include "common/checkpoint/export.h"

#include <fmt/core.h>

#include "common/error.h"
#include "common/json.h"
#include "common/model_config.h"

namespace lockstep {
namespace {

std::vector<std::vector<ParameterSpec>> deal_out(std::vector<ParameterSpec> parameters,
                                                 int64_t file_elements) {
  std::vector<std::vector<ParameterSpec>> files(1);
  int64_t filled = 0;
  for (ParameterSpec& parameter : parameters) {
    const int64_t count = element_count(parameter.shape);
    if (filled > 0 && filled + count > file_elements) {
      files.emplace_back();
      filled = 0;
    }
    filled += count;
    files.back().push_back(std::move(parameter));
  }
  return files;
}

Tensor read_whole(const WeightSource& source, const ParameterSpec& parameter, DType dtype) {
  constexpr int64_t kChunk = int64_t{1} << 20;
  Tensor whole(dtype, parameter.shape);
  for (int64_t begin = 0; begin < whole.count(); begin += kChunk) {
    const Tensor part = source.read(parameter, begin, std::min(begin + kChunk, whole.count()));
    convert(part.data(), part.dtype(), whole.mutable_data() + begin * size_bytes(dtype), dtype, part.count());
  }
  return whole;
}

const char* torch_name(DType dtype) {
  if (dtype == DType::kF64) return "float64";
  return dtype == DType::kF32 ? "float32" : dtype == DType::kBF16 ? "bfloat16" : "float16";
}

}  // namespace

void export_model(const Checkpoint& checkpoint, const std::filesystem::path& out, DType dtype,
                  int64_t file_bytes) {
  Json::Value config = checkpoint.manifest().model;
  const std::string origin = (checkpoint.folder() / checkpoint::kManifestFile).string();
  const auto files =
      deal_out(parse_model_config(config, origin).parameters(), file_bytes / size_bytes(dtype));
  const SavedWeights weights(checkpoint, kWeightKind);
  Json::Value index;
  int64_t total_bytes = 0;
  for (size_t number = 1; number <= files.size(); ++number) {
    const std::string file = files.size() == 1
                                 ? "model.safetensors"
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", number, files.size());
    std::unordered_map<std::string, Tensor> tensors;
    for (const ParameterSpec& parameter : files[number - 1]) {
      const auto saved = checkpoint.manifest().tensors.find(parameter.name);
      if (saved == checkpoint.manifest().tensors.end() || saved->second.shape != parameter.shape)
        throw InputError(fmt::format("{}: it does not list {} as its model has it", origin, parameter.name));
      total_bytes += (tensors[parameter.name] = read_whole(weights, parameter, dtype)).size_bytes();
      index["weight_map"][parameter.name] = file;
    }
    write_safetensors(out / file, tensors, "pt");
  }
  index["metadata"]["total_size"] = total_bytes;
  if (files.size() > 1) write_text_file(out / "model.safetensors.index.json", to_json_text(index) + "\n");
  // transformers 4 reads the one key, and 5 the other.
  config["torch_dtype"] = config["dtype"] = torch_name(dtype);
  write_text_file(out / "config.json", to_json_text(config) + "\n");
}

}  // namespace lockstep
