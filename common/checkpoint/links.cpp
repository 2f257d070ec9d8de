#include "common/checkpoint/links.h"

#include <deque>

#include "common/checkpoint/disk.h"

namespace lockstep::checkpoint {

namespace fs = std::filesystem;

LinkTargets::LinkTargets(const fs::path& folder) {
  std::error_code error;
  root_ = fs::canonical(folder, error);
  require_success(error, "open", folder);
  search(root_, /*deep=*/true);
  search(root_.parent_path(), /*deep=*/false);
}

void LinkTargets::search(const fs::path& folder, bool deep) {
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::end(next); next.increment(error)) {
    std::error_code vanished;
    if (next->is_symlink(vanished)) {
      follow(folder, next->path().filename());
    } else if (deep && next->is_directory(vanished)) {
      search(next->path(), deep);
    }
  }
  // A folder such as lost+found is closed to us, and another program may remove one of its own.
  if (error != std::errc::permission_denied && error != std::errc::no_such_file_or_directory) {
    require_success(error, "list", folder);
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
