// The files from which a subject takes a case.
#pragma once

#include <filesystem>

#include "properties/run.h"

namespace lockstep::properties::subjects {

// Fills a new folder, as docs/subjects.md describes.
void write_request(const Run& run, const std::filesystem::path& folder);

}  // namespace lockstep::properties::subjects
