// File operations that survive a kill or a power cut. Every failure is an InputError that names the file.
#pragma once

#include <chrono>
#include <filesystem>
#include <span>
#include <string_view>
#include <system_error>
#include <vector>

namespace lockstep::checkpoint {

// Whatever is unfinished has a name that starts like this, and may be removed by whoever holds the lock.
inline constexpr std::string_view kScratchPrefix = ".lockstep-";

std::filesystem::path rank_file_path(const std::filesystem::path& checkpoint, int rank);

// Throws if `error` is set.
void require_success(std::error_code error, std::string_view verb, const std::filesystem::path& path);

// What `folder` holds, in no order.
std::vector<std::filesystem::directory_entry> entries_of(const std::filesystem::path& folder);
// The type of `path` itself, never that of a link's target.
std::filesystem::file_type type_of(const std::filesystem::path& path);
std::filesystem::file_type type_of(const std::filesystem::directory_entry& entry);
inline bool is_taken(const std::filesystem::path& path) {
  return type_of(path) != std::filesystem::file_type::not_found;
}

// Returns once a file's bytes, or a folder's entries, are on the disk.
void sync_to_disk(const std::filesystem::path& path);
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);
// Afterwards `file` is on the disk. At every moment it holds either its old bytes or all of `pieces`.
void write_durably(const std::filesystem::path& file, std::span<const std::string_view> pieces);
void write_durably(const std::filesystem::path& file, std::string_view text);

// Each path is either whole or gone at every moment. Links are removed and never followed.
void remove_atomically(std::span<const std::filesystem::path> paths);
// Removes what an interrupted save or removal left in `folder`.
void remove_scratch(const std::filesystem::path& folder);

// Keeps other writers out of a folder while it lives. The system releases it when the process dies.
class FolderLock {
 public:
  static constexpr std::string_view kFile = ".lock";
  // The folder itself is locked, and so is its lock file if it has one. Only the file's lock reaches other
  // machines, but a visitor leaves no file behind in another trainer's folder.
  enum class Role { kOwner, kVisitor };

  // Refuses if another process has not let go within `patience`.
  FolderLock(const std::filesystem::path& folder, Role role, std::chrono::seconds patience = {});

 private:
  struct Descriptor {
    Descriptor() = default;
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor();
    int number = -1;
  };

  Descriptor folder_;
  Descriptor file_;
};

}  // namespace lockstep::checkpoint
