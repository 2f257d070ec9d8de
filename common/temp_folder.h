// A fresh folder under TMPDIR, removed with the object.
#pragma once

#include <filesystem>

namespace lockstep {

class TempFolder {
 public:
  // Throws UnavailableError if none can be made.
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep
