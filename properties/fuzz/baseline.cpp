#include "properties/fuzz/baseline.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/field.h"
#include "common/json.h"
#include "common/random.h"
#include "properties/fuzz/generator.h"

namespace lockstep::properties::fuzz {

std::set<std::string> symptoms_of(const Judgement& judgement) {
  std::set<std::string> symptoms;
  for (const auto& [symptom, detail] : judgement.symptoms) symptoms.insert(symptom);
  if (symptoms.empty() && judgement.failed())
    symptoms.insert(fmt::format("{}: {}", name_of(judgement.property), judgement.kind));
  return symptoms;
}

bool Baseline::has(int64_t index, const std::string& symptom) const {
  return failed.contains(index) && failed.at(index).contains(symptom);
}

bool Baseline::has_anywhere(const std::string& symptom) const {
  return std::any_of(failed.begin(), failed.end(),
                     [&](const auto& one) { return one.second.contains(symptom); });
}

std::string digest_of(const Space& space, uint64_t seed, int64_t drawn) {
  constexpr int64_t kEnough = 256;
  uint64_t digest = 0;
  for (int64_t index = 0; index < std::min(drawn, kEnough); ++index) {
    const Json::Value spec = to_json(space.case_of(generate(space, seed, index)));
    digest = RandomStream(digest, to_json_text(spec, /*indented=*/false)).bits(0);
  }
  return fmt::format("{:016x}", digest);
}

Json::Value to_json(const Baseline& baseline) {
  Json::Value json;
  json["seed"] = baseline.seed;
  json["drawn"] = baseline.drawn;
  json["digest"] = baseline.digest;
  json["failed"] = Json::objectValue;
  for (const auto& [index, symptoms] : baseline.failed) {
    for (const std::string& symptom : symptoms) json["failed"][symptom].append(index);
  }
  return json;
}

Baseline parse_baseline(const Json::Value& report, const std::string& origin) {
  const Field root(report, origin);
  const Field search = root.object()["search"];
  if (!search.present()) root.refuse("is not the report of a search; make one with `lockstep fuzz --json`");
  Baseline baseline{static_cast<uint64_t>(search["seed"].integer()), search["drawn"].integer(1),
                    search["digest"].text()};
  for (const std::string& symptom : search["failed"].object().keys()) {
    for (const Field& index : search["failed"][symptom].items())
      baseline.failed[index.integer()].insert(symptom);
  }
  return baseline;
}

}  // namespace lockstep::properties::fuzz
