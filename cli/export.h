// `ckpt export`.
#pragma once

#include "cli/command.h"

namespace lockstep::cli {

Command add_export(CLI::App& ckpt);

}  // namespace lockstep::cli
