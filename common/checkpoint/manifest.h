// checkpoint.json: where a run stood, and which rank's file holds which elements.
#pragma once

#include <json/value.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/checkpoint/saved.h"
#include "common/tensor.h"

namespace lockstep {

// Kinds of values, besides the optimizer's state, which is named as in traces.
inline constexpr const char* kWeightKind = "weight";  // Saved only where it is not the master, rounded.
inline constexpr const char* kMasterKind = "master";

struct SavedTensor {
  // Elements [begin, end) of the flattened tensor.
  struct Piece {
    int rank;
    int64_t begin;
    int64_t end;
  };

  Piece piece_at(int64_t element) const;
  bool holds(std::string_view kind) const;

  Shape shape;
  std::vector<std::string> kinds;
  // All kinds are cut alike: one piece of `first_length`, and then pieces of `length`.
  int first_rank = 0;
  int rank_stride = 1;
  int64_t first_length = 1;
  int64_t length = 1;
};

using SavedTensors = std::map<std::string, SavedTensor>;

// The trainer's state that is not a tensor.
struct Counters {
  int64_t step = 0;  // Updates attempted. The data goes on at sample step · batch_size.
  int64_t applied_updates = 0;
  double loss_scale = 1;
  int64_t overflows_left = 0;
  int64_t clean_updates = 0;
  int64_t window_steps = 0;  // ZenFlow: those in the sums so far.
  int64_t ballots = 0;
  bool voted = false;
};

struct Manifest {
  std::string run;  // Kept by every resume.
  std::string id;   // Of this checkpoint. It seeds the checksums, so no other's files pass for its own.
  int64_t epoch = 0;
  std::map<std::string, double> metrics;
  Counters counters;

  Json::Value model;         // config.json
  std::string model_folder;  // Where the first weights came from, and the tokeniser may still be. Or empty.
  Json::Value config;        // As the user wrote it.
  DType precision = DType::kF32;
  int ranks = 1;
  int64_t batch_size = 1;
  int64_t micro_batch_size = 1;
  std::string data;     // A digest of samples that the run has taken.
  std::string zenflow;  // The settings that its counters depend on. Empty without it.
  SavedTensors tensors;
};

std::string to_text(const Manifest& manifest);

// Throws InputError if the file is missing, damaged, or of a newer format.
Manifest read_manifest(const std::filesystem::path& file);

}  // namespace lockstep
