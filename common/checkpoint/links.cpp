#include "common/checkpoint/links.h"

#include <unistd.h>

#include <deque>

#include "common/checkpoint/disk.h"

namespace lockstep::checkpoint {

namespace fs = std::filesystem;

LinkTargets::LinkTargets(const fs::path& folder) {
  std::error_code error;
  root_ = fs::canonical(folder, error);
  require_success(error, "open", folder);
  search(root_);
  for (fs::directory_iterator next(root_.parent_path(), error); !error && next != fs::end(next);
       next.increment(error)) {
    std::error_code vanished;
    if (next->is_symlink(vanished)) follow(root_.parent_path(), next->path().filename());
  }
}

void LinkTargets::search(const fs::path& folder) {
  for (const fs::directory_entry& entry : entries_of(folder)) {
    const fs::file_type type = type_of(entry);
    if (type == fs::file_type::symlink) follow(folder, entry.path().filename());
    // A folder such as lost+found is closed to us, and so are its links.
    if (type == fs::file_type::directory && ::access(entry.path().c_str(), R_OK | X_OK) == 0)
      search(entry.path());
  }
}

// Resolves a path one component at a time, as the system does, since a chain of links needs every stop.
void LinkTargets::follow(const fs::path& from, const fs::path& target) {
  constexpr int kMaxLinks = 40;
  const std::string origin = from.string() + '/';
  fs::path at = from;
  std::deque<fs::path> ahead(target.begin(), target.end());
  for (int links = 0; !ahead.empty() && links <= kMaxLinks;) {
    const fs::path component = std::move(ahead.front());
    ahead.pop_front();
    if (component.empty() || component == ".") continue;
    at = component == ".." ? at.parent_path() : at / component;
    if (!origin.starts_with(at.string() + '/')) reached_.insert(at.string());
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(at, not_a_link);
    if (not_a_link) continue;
    ++links;
    at = at.parent_path();
    ahead.insert(ahead.begin(), next.begin(), next.end());
  }
}

bool LinkTargets::reach(const fs::path& relative) const {
  return !reached_.empty() && reached_.contains((root_ / relative).string());
}

}  // namespace lockstep::checkpoint
