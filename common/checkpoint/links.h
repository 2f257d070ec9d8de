// What symbolic links lead to. Removing any of it would break a link.
#pragma once

#include <filesystem>
#include <string>
#include <unordered_set>

namespace lockstep::checkpoint {

class LinkTargets {
 public:
  // Follows every link at any depth in `folder`, and those directly in the folder above.
  explicit LinkTargets(const std::filesystem::path& folder);

  // Whether a link outside `relative` leads to it, into it or through it.
  bool reach(const std::filesystem::path& relative) const;

 private:
  void search(const std::filesystem::path& folder, bool deep);
  void follow(const std::filesystem::path& from, const std::filesystem::path& target);

  std::filesystem::path root_;
  std::unordered_set<std::string> reached_;
};

}  // namespace lockstep::checkpoint
