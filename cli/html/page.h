// --html: one self-contained page for a command's outcome.
#pragma once

#include <string>
#include <string_view>

#include "cli/command.h"

namespace lockstep::cli::html {

std::string to_page(std::string_view command, const Outcome& outcome);

}  // namespace lockstep::cli::html
