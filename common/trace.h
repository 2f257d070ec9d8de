// Traces on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "common/record.h"

namespace lockstep {

class SafetensorsFile;

// Throws InputError, naming the file, for anything missing, truncated, misshapen or oversized.
class TraceReader {
 public:
  // Reads trace.json, and checks that every rank's file of every step exists.
  explicit TraceReader(std::filesystem::path folder);

  const RunHeader& header() const { return *header_; }

  // `step` is in [0, header().steps]. Each tensor of a known key has been checked to be of the kind and shape
  // that the header implies, and those that the format requires are present.
  std::unique_ptr<Snapshot> open_step(int64_t step) const;

 private:
  std::filesystem::path folder_;
  // Snapshots share both, and may outlive the reader.
  std::shared_ptr<const RunHeader> header_;
  std::shared_ptr<const SafetensorsFile> first_;  // Rank 0's file of step 0.
};

class TraceWriter {
 public:
  // Throws InputError if the folder cannot be made or is not empty: nothing is ever overwritten.
  explicit TraceWriter(std::filesystem::path folder);

  void write_step(int64_t step, int world_size, const MemorySnapshot& snapshot) const;
  // Called last, so that a folder with a trace.json is a whole trace. header.rates must be filled in.
  void write_header(const RunHeader& header) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace lockstep
