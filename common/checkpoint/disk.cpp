#include "common/checkpoint/disk.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <set>
#include <thread>

#include "common/error.h"
#include "common/file.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

std::error_code error_if(bool failed) { return {failed ? errno : 0, std::generic_category()}; }

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

void rename_path(const fs::path& from, const fs::path& to) {
  require_success(error_if(::rename(from.c_str(), to.c_str()) != 0), "rename", from);
}

void remove_tree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  require_success(error, "remove", path);
}

}  // namespace

fs::path rank_file_path(const fs::path& checkpoint, int rank) {
  return checkpoint / fmt::format("rank-{}.safetensors", rank);
}

void require_success(std::error_code error, std::string_view verb, const fs::path& path) {
  if (error) throw InputError(fmt::format("{}: cannot {} it: {}", path.string(), verb, error.message()));
}

std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::end(next); next.increment(error)) {
    entries.push_back(*next);
  }
  require_success(error, "list", folder);
  return entries;
}

fs::file_type type_of(const fs::path& path) {
  std::error_code error;
  const fs::file_type type = fs::symlink_status(path, error).type();
  if (type != fs::file_type::not_found) require_success(error, "examine", path);
  return type;
}

// These questions are answered from the listing, without a system call.
fs::file_type type_of(const fs::directory_entry& entry) {
  std::error_code error;
  if (entry.is_symlink(error)) return fs::file_type::symlink;
  if (entry.is_directory(error)) return fs::file_type::directory;
  return entry.is_regular_file(error) ? fs::file_type::regular : type_of(entry.path());
}

void sync_to_disk(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // EINVAL: the file system has no such operation, as some have none for folders.
  const std::error_code error = error_if(descriptor < 0 || (::fsync(descriptor) != 0 && errno != EINVAL));
  if (descriptor >= 0) ::close(descriptor);
  require_success(error, "write", path);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  rename_path(from, to);
  sync_to_disk(folder_of(to));
}

void write_durably(const fs::path& file, std::span<const std::string_view> pieces) {
  const size_t tag =
      std::hash<std::string>()(file.filename().string());  // The name may be as long as can be.
  const fs::path draft = folder_of(file) / fmt::format("{}writing-{:x}", kScratchPrefix, tag);
  try {
    write_file(draft, pieces);
    sync_to_disk(draft);
    rename_durably(draft, file);
  } catch (const InputError& error) {
    ::unlink(draft.c_str());
    throw InputError(fmt::format("{} was not written: {}", file.string(), error.what()));
  }
}

void write_durably(const fs::path& file, std::string_view text) { write_durably(file, {&text, 1}); }

void remove_atomically(std::span<const fs::path> paths) {
  std::set<fs::path> parents;
  std::vector<fs::path> hidden;
  for (const fs::path& path : paths) {
    parents.insert(folder_of(path));
    if (type_of(path) != fs::file_type::directory) {
      require_success(error_if(::unlink(path.c_str()) != 0 && errno != ENOENT), "remove", path);
      continue;
    }
    hidden.push_back(folder_of(path) / fmt::format("{}deleting-{}", kScratchPrefix, hidden.size()));
    remove_tree(hidden.back());
    rename_path(path, hidden.back());
  }
  for (const fs::path& parent : parents) sync_to_disk(parent);
  for (const fs::path& path : hidden) remove_tree(path);
}

void remove_scratch(const fs::path& folder) {
  for (const fs::directory_entry& entry : entries_of(folder)) {
    const std::string name = entry.path().filename();
    for (const char* activity : {"saving-", "writing-", "deleting-"}) {
      if (name.starts_with(std::string(kScratchPrefix) + activity)) remove_tree(entry.path());
    }
  }
}

FolderLock::Descriptor::~Descriptor() {
  if (number >= 0) ::close(number);
}

FolderLock::FolderLock(const fs::path& folder, Role role, std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const auto lock = [&](const Descriptor& descriptor) {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      const std::error_code error = error_if(::flock(descriptor.number, LOCK_EX | LOCK_NB) != 0);
      if (error != std::errc::operation_would_block) return error;
      if (std::chrono::steady_clock::now() >= deadline) break;
    }
    throw InputError(
        fmt::format("{}: another job is writing to this folder; wait for it to end, or use another folder",
                    folder.string()));
  };
  folder_.number = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  require_success(error_if(folder_.number < 0), "open", folder);
  lock(folder_);  // Network file systems may be unable to lock a folder. The file's lock holds there.
  const fs::path file = folder / kFile;
  if (role == Role::kVisitor && type_of(file) != fs::file_type::regular) return;
  file_.number = ::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  require_success(error_if(file_.number < 0), "write", file);
  require_success(lock(file_), "lock", file);
}

}  // namespace lockstep::checkpoint
