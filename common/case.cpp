#include "common/case.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/field.h"
#include "common/json.h"

namespace lockstep {

namespace fs = std::filesystem;

namespace {

void require_known_keys(const Field& object, std::string_view kind,
                        const std::vector<std::string_view>& known) {
  for (const std::string& key : object.keys()) {
    if (std::find(known.begin(), known.end(), key) == known.end())
      object[key].refuse(fmt::format("is not a key of {}; those are {}", kind, fmt::join(known, ", ")));
  }
}

Restart parse_restart(const Field& field) {
  require_known_keys(field.object(), "a restart", {"step", "ranks", "set"});
  Restart restart{.step = field["step"].integer(1, kMaxSteps)};
  if (field["ranks"].present()) restart.ranks = static_cast<int>(field["ranks"].integer(1, kMaxRanks));
  for (const Field& assignment : field["set"].items()) restart.overrides.push_back(assignment.text());
  return restart;
}

}  // namespace

Json::Value to_json(const Case& run) {
  Json::Value json;
  json["format"] = kCaseFormat;
  json["model"] = run.model.config;
  if (!run.model.weights_dir.empty()) json["weights"] = fs::absolute(run.model.weights_dir).string();
  json["config"] = run.config.json;
  json["ranks"] = run.shape.ranks;
  json["steps"] = run.shape.steps;
  if (run.shape.precision) json["precision"] = std::string(name_of(*run.shape.precision));
  json["backend"] = std::string(kBackendNames.at(static_cast<size_t>(run.backend)));
  if (!run.data.empty()) json["data"] = fs::absolute(run.data).string();
  if (run.sample_length > 0) json["seq_len"] = run.sample_length;
  if (run.forward_only) json["forward_only"] = true;
  if (run.samples) json["samples"] = *run.samples;
  json["seed"] = run.seed;
  if (!run.checkpoint.empty()) json["checkpoint"] = fs::absolute(run.checkpoint).string();
  if (run.restart) {
    json["restart"]["step"] = run.restart->step;
    if (run.restart->ranks) json["restart"]["ranks"] = *run.restart->ranks;
    if (!run.restart->overrides.empty()) json["restart"]["set"] = to_json_list(run.restart->overrides);
  }
  return json;
}

Case parse_case(const Json::Value& json, const fs::path& file) {
  const std::string origin = file.string();
  const Field root(json, origin);
  if (!root.object()["model"].present() || !root["config"].present()) {
    root.refuse(
        R"(is not a case, which has a "model" and a "config"; to run separate files, use --model and --config)");
  }
  if (root["format"].integer_or(kCaseFormat, 1) > kCaseFormat) {
    root["format"].refuse(
        fmt::format("is newer than {}, the newest that this release reads; upgrade lockstep", kCaseFormat));
  }
  require_known_keys(root, "a case",
                     {"format", "model", "weights", "config", "ranks", "steps", "precision", "backend",
                      "data", "seq_len", "seed", "forward_only", "samples", "checkpoint", "restart"});
  const auto path_at = [&](std::string_view key) {
    return root[key].present() ? file.parent_path() / root[key].text() : fs::path();
  };

  Case run;
  run.model = {file, root["model"].object().json(), path_at("weights")};
  run.config = {origin, root["config"].object().json()};
  run.shape.ranks = static_cast<int>(root["ranks"].integer_or(1, 1, kMaxRanks));
  run.shape.steps = root["steps"].integer(1, kMaxSteps);
  if (root["precision"].present()) run.shape.precision = root["precision"].float_type();
  if (root["backend"].present()) run.backend = static_cast<Backend>(root["backend"].choice(kBackendNames));
  run.data = path_at("data");
  run.sample_length = root["seq_len"].integer_or(0, 1);
  run.forward_only = root["forward_only"].flag_or(false);
  if (root["samples"].present()) run.samples = root["samples"].integer(0, kMaxSamples);
  if (run.samples && !run.forward_only)
    root["samples"].refuse("needs forward_only; training takes `steps` whole batches");
  run.seed = root["seed"].integer_or(0);
  run.checkpoint = path_at("checkpoint");
  if (root["restart"].present()) run.restart = parse_restart(root["restart"]);
  return run;
}

}  // namespace lockstep
