// What a checkpoint says of its run, and whether another run may go on from it.
#pragma once

#include <string>
#include <vector>

#include "common/checkpoint/checkpoint.h"
#include "properties/run.h"

namespace lockstep::properties {

// Of the first sample, and the last that was taken: enough to tell another file, length, seed or masking.
std::string data_digest(const SampleSource& samples, int64_t taken);

// Makes the manifests of one run's checkpoints.
class Manifests {
 public:
  explicit Manifests(const Run& run);

  const SavedTensors& layout() const { return common_.tensors; }
  // It is the same on every rank.
  std::string id_at(int64_t step) const;
  // Without metrics.
  Manifest at(const Counters& counters) const;

 private:
  const Run& run_;
  Manifest common_;
};

// Like resolve_config, but with enough micro-batches for the checkpoint's global batch. A config whose batch
// sizes were edited must give that batch itself.
ResolvedConfig resolve_resumed_config(const Case& spec, const ModelSpec& model, const Checkpoint& checkpoint);

// Throws InputError unless the checkpoint's state and data position mean the same to `run`. Returns a note
// for each setting that has changed.
std::vector<std::string> require_resumable(const Run& run, const Checkpoint& checkpoint);

}  // namespace lockstep::properties
