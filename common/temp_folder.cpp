#include "common/temp_folder.h"

#include <cstdlib>
#include <string>

#include "common/error.h"

namespace lockstep {

namespace fs = std::filesystem;

TempFolder::TempFolder() {
  std::error_code error;
  std::string pattern = fs::temp_directory_path(error) / "lockstep-XXXXXX";
  if (error || mkdtemp(pattern.data()) == nullptr)
    throw UnavailableError("cannot make a temporary folder for the ranks; set TMPDIR to a writable one");
  path_ = fs::absolute(pattern);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace lockstep
