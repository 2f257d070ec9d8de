// A training run's JSON-lines log.
#pragma once

#include <json/value.h>

#include <filesystem>
#include <fstream>
#include <mutex>

namespace lockstep::cli {

// Failures are InputErrors that name the file.
class TrainingLog {
 public:
  // Appends to the file. With an empty path it logs nothing.
  explicit TrainingLog(std::filesystem::path file);

  // Adds `event` and `time`. Safe to call from several threads.
  void add(const char* event, Json::Value fields);

 private:
  void flush();

  std::filesystem::path file_;
  std::ofstream out_;
  std::mutex mutex_;
};

}  // namespace lockstep::cli
