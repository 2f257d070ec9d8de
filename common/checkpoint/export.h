// A checkpoint's model, as a Hugging Face folder.
#pragma once

#include <cstdint>
#include <filesystem>

#include "common/checkpoint/checkpoint.h"

namespace lockstep {

// It also bounds the memory that exporting takes, unless one tensor is larger.
inline constexpr int64_t kExportedFileBytes = int64_t{2} << 30;

// Writes the weights that forward would use next, into the existing folder `out`. A type wider than the run's
// gets the digits of the masters. config.json comes last, so a folder that has it is whole.
void export_model(const Checkpoint& checkpoint, const std::filesystem::path& out, DType dtype,
                  int64_t file_bytes = kExportedFileBytes);

}  // namespace lockstep
