// Somebody else's trainer, driven through the protocol of docs/subjects.md.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/temp_folder.h"
#include "properties/run.h"
#include "properties/subjects/process.h"

namespace lockstep::properties::subjects {

struct SubjectOptions {
  std::string command;  // For /bin/sh.
  std::string option;   // What names it on lockstep's command line.
  double start_seconds = 600;
  double case_seconds = 60;
};

struct Answer {
  enum class Result { kDone, kRefused, kUnchecked, kCrashed, kHung };

  Result result = Result::kDone;
  std::string message;
  std::string where;  // Of a crash or hang: the same whenever it has the same cause.
};

// Safe to use from several threads, each of which then gets a launch of its own.
class Subject {
 public:
  // Launches it. Throws UnavailableError if it does not greet, and InputError if it breaks the protocol.
  explicit Subject(SubjectOptions options);

  const std::string& name() const { return name_; }
  const std::string& option() const { return options_.option; }
  const Json::Value& features() const { return greeting_["features"]; }

  // If the answer is kDone, `use` is called with the trace's folder, which is removed afterwards.
  Answer train(const Run& run, const std::function<void(const std::filesystem::path&)>& use);

  // Returns whether the script shows a fault by itself; nothing if the subject wrote none.
  std::optional<bool> write_script(const Run& run, const std::filesystem::path& file);

  // Ends every launch, and returns the CPU time that all of them took.
  double stop();

 private:
  struct Launch {
    TempFolder folder;
    std::optional<Process> process;
  };

  std::unique_ptr<Launch> launch();
  // The next line of the protocol. Nothing if the subject ended, or let `seconds` pass.
  static std::optional<Json::Value> listen(Launch& launch, double seconds);
  // Ends a launch that fell silent, and says how.
  Answer bury(Launch& launch, double seconds);
  Answer ask(const Run& run, Json::Value request,
             const std::function<void(const Json::Value&, const std::filesystem::path&)>& on_done);

  const SubjectOptions options_;
  Json::Value greeting_;
  std::string name_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Launch>> idle_;
  double cpu_seconds_ = 0;
};

}  // namespace lockstep::properties::subjects
