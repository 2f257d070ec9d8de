// Fits the fuzzer's features to those that a subject names in its greeting.
#pragma once

#include <deque>
#include <string>

#include "properties/fuzz/space.h"

namespace lockstep::properties::subjects {

// Whether the feature only says how large a case is. Those are drawn for every subject.
bool is_size(std::string_view feature);

class SubjectFeatures {
 public:
  // Throws InputError for a bad `features`. This object must outlive `space`, whose new rows point into it.
  void fit(fuzz::Space& space, const Json::Value& features);

 private:
  std::string_view keep(std::string text) { return texts_.emplace_back(std::move(text)); }

  std::deque<std::string> texts_;
};

}  // namespace lockstep::properties::subjects
