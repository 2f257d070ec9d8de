// Finds the step, the epoch and a metric in a name whose template is unknown.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/checkpoint/number.h"

namespace lockstep::checkpoint {

struct Fields {
  std::optional<Number> value;  // Of the monitored key.
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  std::optional<int64_t> samples;
  // The value follows a "-" that was taken for a separator, and nothing in the name rules out a sign.
  bool sign_in_doubt = false;
  size_t begin = 0;  // The text from the first of these fields to the last.
  size_t end = 0;

  bool any() const { return value || step || epoch || samples; }
};

// `body` is a name without its folder and suffixes. A field that has two readings is left empty.
Fields read_fields(std::string_view body, std::string_view monitor);

// What stays the same in all the names of one run: the text that is no field, and keys such as seed and fold.
std::string series_of(std::string_view body, std::string_view monitor);

// Whether `word` names a part of the data, as "val" and "train" do.
bool is_split(std::string_view word);
// Whether `word` says nothing about a run or a metric, as "model" and "best" do.
bool is_filler(std::string_view word);
bool is_step_key(std::string_view key);

}  // namespace lockstep::checkpoint
