// What a search drew and which cases failed: what a report holds so that a later run can be compared with it.
#pragma once

#include <json/value.h>

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "properties/fuzz/properties.h"
#include "properties/fuzz/space.h"

namespace lockstep::properties::fuzz {

// Each way in which a failed case failed.
std::set<std::string> symptoms_of(const Judgement& judgement);

struct Baseline {
  uint64_t seed = 0;
  int64_t drawn = 0;   // Cases 0 to drawn - 1 ran.
  std::string digest;  // Of those cases.
  std::map<int64_t, std::set<std::string>> failed;

  bool has(int64_t index, const std::string& symptom) const;
  bool has_anywhere(const std::string& symptom) const;
};

// It changes if the cases do.
std::string digest_of(const Space& space, uint64_t seed, int64_t drawn);

Json::Value to_json(const Baseline& baseline);
// Throws InputError, naming `origin`, unless `report` is one of `fuzz --json`.
Baseline parse_baseline(const Json::Value& report, const std::string& origin);

}  // namespace lockstep::properties::fuzz
