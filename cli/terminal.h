// Help for a person at a terminal.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "cli/command.h"

namespace lockstep::cli {

// In the verdict's colour, if `stream` is a terminal and NO_COLOR is unset or empty.
std::string painted(std::string_view text, Exit exit, std::FILE* stream);

// For standard output: paints the verdict where it starts a line, as in "fail: ...".
std::string with_painted_verdict(std::string text, Exit exit);

// The message for a command line that did not parse. A misspelt word explains more than what follows from it.
std::string with_suggestion(const CLI::App& app, const std::string& problem);

}  // namespace lockstep::cli
