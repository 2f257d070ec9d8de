// What each simulated rank launched lately, so that a race or a hang can be shown in its setting.
#pragma once

#include <json/value.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"
#include "engine/device/device.h"

namespace lockstep::engine {

// `timelines` is a list by rank. Each has its `rank`, whether it is a `culprit`, its `position` if it is
// stuck, and some `operations` in the order of launch. One of those has a `stream`, a `name` and a `detail`;
// its `number` in the stream or among the collectives; whether it is `pending` or a `culprit`; and how many
// before it are `omitted`.
class SimFailure : public RunFailure {
 public:
  SimFailure(const std::string& message, Json::Value by_rank)
      : RunFailure(message), timelines(std::move(by_rank)) {}

  Json::Value timelines;
};

class Timeline {
 public:
  // One side of a race.
  struct Culprit {
    Stream stream;
    int64_t number;
    const char* name;
    std::string deed;
  };

  void launch(Stream stream, const Kernel& kernel) {
    add({operation_name(kernel), ++launched_[stream], stream});
  }
  void launch(Stream stream, const Collective& collective);
  void record(Stream stream) { event_numbers_.push_back(launched_[stream]); }
  void wait(Stream stream, Event event) { add({nullptr, event_numbers_.at(event.id), stream, event.stream}); }
  void finish_collective() { ++finished_collectives_; }

  // The work around both culprits, and the last wait between their streams.
  Json::Value around(const std::array<Culprit, 2>& race) const;
  Json::Value latest() const;
  // Those before and after the first unfinished one.
  Json::Value collectives(bool is_culprit) const;

 private:
  struct Entry {
    const char* name;  // Null for a wait.
    int64_t number;    // Of the operation in its stream, from 1; or of the last that a wait is for.
    Stream stream;
    Stream awaited = kComputeStream;
    DType dtype = DType::kF64;
    int64_t count = -1;      // A collective's elements, if all members have as many.
    int64_t collective = 0;  // Its place among the rank's collectives, from 1.
  };

  void add(const Entry& entry);
  static Json::Value to_json(const Entry& entry);

  std::vector<Entry> entries_;
  std::array<int64_t, kStreamCount> launched_ = {};
  std::vector<int64_t> event_numbers_;
  int64_t launched_collectives_ = 0;
  int64_t finished_collectives_ = 0;
};

}  // namespace lockstep::engine
