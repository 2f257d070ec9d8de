#include "cli/training_log.h"

#include <cerrno>
#include <chrono>

#include "common/checkpoint/disk.h"
#include "common/json.h"

namespace lockstep::cli {
namespace {

// As a kill or a full disk may leave it.
bool ends_in_mid_line(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return false;
  std::ifstream in(file, std::ios::binary);
  return in.seekg(-1, std::ios::end) && in.get() != '\n';
}

}  // namespace

TrainingLog::TrainingLog(std::filesystem::path file) : file_(std::move(file)) {
  if (file_.empty()) return;
  const bool torn = ends_in_mid_line(file_);
  out_.open(file_, std::ios::app | std::ios::binary);
  if (torn) out_ << '\n';
  flush();
}

void TrainingLog::flush() {
  if (!out_.flush())
    checkpoint::require_success({errno != 0 ? errno : EIO, std::generic_category()}, "write", file_);
}

void TrainingLog::add(const char* event, Json::Value fields) {
  if (file_.empty()) return;
  fields["event"] = event;
  fields["time"] = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  const std::lock_guard lock(mutex_);
  out_ << to_json_text(fields, /*indented=*/false) + "\n";
  flush();
}

}  // namespace lockstep::cli
