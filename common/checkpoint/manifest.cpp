#include "common/checkpoint/manifest.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/case.h"
#include "common/checkpoint/checksum.h"
#include "common/error.h"
#include "common/field.h"
#include "common/json.h"

namespace lockstep {
namespace {

SavedTensor parse_tensor(const Field& field, int ranks) {
  const std::vector<Field> cut = field["cut"].items();
  if (cut.size() != 4) field["cut"].expected("four integers");
  SavedTensor tensor{.shape = field["shape"].shape(),
                     .first_rank = static_cast<int>(cut[0].integer(0, ranks - 1)),
                     .rank_stride = static_cast<int>(cut[1].integer(1, ranks)),
                     .first_length = cut[2].integer(1, kMaxTensorElements),
                     .length = cut[3].integer(1, kMaxTensorElements)};
  for (const Field& kind : field["kinds"].items()) tensor.kinds.push_back(kind.text());
  const int64_t later_pieces =
      (element_count(tensor.shape) - tensor.first_length + tensor.length - 1) / tensor.length;
  if (tensor.first_rank + later_pieces * tensor.rank_stride >= ranks)
    field["cut"].refuse("runs past the last rank");
  return tensor;
}

}  // namespace

SavedTensor::Piece SavedTensor::piece_at(int64_t element) const {
  const int64_t index = element < first_length ? 0 : 1 + (element - first_length) / length;
  const int64_t end = first_length + index * length;
  return {narrow<int>(first_rank + index * rank_stride), index == 0 ? 0 : end - length,
          std::min(end, element_count(shape))};
}

bool SavedTensor::holds(std::string_view kind) const {
  return std::find(kinds.begin(), kinds.end(), kind) != kinds.end();
}

std::string to_text(const Manifest& manifest) {
  Json::Value json;
  json["format"] = checkpoint::kFormat;
  json["run"] = manifest.run;
  json["id"] = manifest.id;
  json["step"] = manifest.counters.step;
  json["epoch"] = manifest.epoch;
  json["metrics"] = Json::objectValue;
  for (const auto& [name, value] : manifest.metrics) json["metrics"][name] = value;
  json["applied_updates"] = manifest.counters.applied_updates;
  json["scaler"]["scale"] = manifest.counters.loss_scale;
  json["scaler"]["overflows_left"] = manifest.counters.overflows_left;
  json["scaler"]["clean_updates"] = manifest.counters.clean_updates;
  json["zenflow"]["window_steps"] = manifest.counters.window_steps;
  json["zenflow"]["ballots"] = manifest.counters.ballots;
  json["zenflow"]["voted"] = manifest.counters.voted;
  json["zenflow"]["settings"] = manifest.zenflow;
  json["model"] = manifest.model;
  json["model_folder"] = manifest.model_folder;
  json["config"] = manifest.config;
  json["precision"] = std::string(name_of(manifest.precision));
  json["ranks"] = manifest.ranks;
  json["batch_size"] = manifest.batch_size;
  json["micro_batch_size"] = manifest.micro_batch_size;
  json["data"] = manifest.data;
  for (const auto& [name, tensor] : manifest.tensors) {
    Json::Value& entry = json["tensors"][name];
    entry["shape"] = to_json_list(tensor.shape);
    entry["kinds"] = to_json_list(tensor.kinds);
    entry["cut"] =
        to_json_list(Shape{tensor.first_rank, tensor.rank_stride, tensor.first_length, tensor.length});
  }
  return to_vouched_text(json);
}

// Metrics are for ranking checkpoints, which reads them by itself.
Manifest read_manifest(const std::filesystem::path& file) {
  const std::string origin = file.string();
  const Json::Value json = read_vouched_json(file);
  const Field root(json, origin);
  if (root["format"].integer(1) > checkpoint::kFormat) {
    root["format"].refuse(fmt::format(
        "is newer than {}, the newest that this release reads; upgrade lockstep", checkpoint::kFormat));
  }
  Manifest manifest{.run = root["run"].text(),
                    .id = root["id"].text(),
                    .epoch = root["epoch"].integer(),
                    .counters = {.step = root["step"].integer(1, kMaxSteps),
                                 .applied_updates = root["applied_updates"].integer(0, kMaxSteps),
                                 .loss_scale = root["scaler"]["scale"].number(kPositive),
                                 .overflows_left = root["scaler"]["overflows_left"].integer(),
                                 .clean_updates = root["scaler"]["clean_updates"].integer(),
                                 .window_steps = root["zenflow"]["window_steps"].integer(),
                                 .ballots = root["zenflow"]["ballots"].integer(),
                                 .voted = root["zenflow"]["voted"].flag()},
                    .model = root["model"].object().json(),
                    .model_folder = root["model_folder"].text(),
                    .config = root["config"].object().json(),
                    .precision = root["precision"].float_type(),
                    .ranks = static_cast<int>(root["ranks"].integer(1, kMaxRanks)),
                    .batch_size = root["batch_size"].integer(1, kMaxSamples),
                    .micro_batch_size = root["micro_batch_size"].integer(1, kMaxSamples),
                    .data = root["data"].text(),
                    .zenflow = root["zenflow"]["settings"].text()};
  const Field tensors = root["tensors"];
  for (const std::string& name : tensors.keys())
    manifest.tensors.emplace(name, parse_tensor(tensors[name], manifest.ranks));
  return manifest;
}

}  // namespace lockstep
