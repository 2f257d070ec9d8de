#include "cli/terminal.h"

#include <fmt/color.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

#include "common/config/section.h"

namespace lockstep::cli {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Empty if none is near.
std::string nearest_name(std::string_view word, std::vector<std::string> names) {
  for (std::string& name : names) std::replace(name.begin(), name.end(), '-', '_');
  const std::vector<std::string_view> candidates(names.begin(), names.end());
  std::string nearest(nearest_word(word, candidates));
  std::replace(nearest.begin(), nearest.end(), '_', '-');
  return nearest;
}

}  // namespace

std::string painted(std::string_view text, Exit exit, std::FILE* stream) {
  if (isatty(fileno(stream)) == 0 || !variable("NO_COLOR").empty() || variable("TERM") == "dumb")
    return std::string(text);
  fmt::terminal_color colour = exit == Exit::kPass ? fmt::terminal_color::green : fmt::terminal_color::red;
  if (exit == Exit::kUnchecked) colour = fmt::terminal_color::yellow;
  return fmt::format(fmt::emphasis::bold | fg(colour), "{}", text);
}

std::string with_painted_verdict(std::string text, Exit exit) {
  const std::string verdict = fmt::format("{}:", verdict_name(exit));
  const size_t found = ("\n" + text).rfind("\n" + verdict);
  if (found != std::string::npos) text.replace(found, verdict.size(), painted(verdict, exit, stdout));
  return text;
}

std::string with_suggestion(const CLI::App& app, const std::string& problem) {
  const CLI::App* parser = &app;
  while (!parser->get_subcommands().empty()) parser = parser->get_subcommands().front();
  std::vector<std::string> flags, commands;
  for (const CLI::Option* option : parser->get_options())
    flags.insert(flags.end(), option->get_lnames().begin(), option->get_lnames().end());
  for (const CLI::App* command : parser->get_subcommands({})) commands.push_back(command->get_name());
  for (const std::string& word : app.remaining(/*recurse=*/true)) {
    const std::string given = word.substr(0, word.find('='));
    const size_t dashes = std::min(given.find_first_not_of('-'), given.size());
    const std::string meant = nearest_name(given.substr(dashes), dashes > 0 ? flags : commands);
    if (!meant.empty())
      return fmt::format("{} is unknown (did you mean {}{}?)", given, dashes > 0 ? "--" : "", meant);
  }
  return problem;
}

}  // namespace lockstep::cli
