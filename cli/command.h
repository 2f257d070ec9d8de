// What every command is made of.
#pragma once

#include <json/value.h>

#include <functional>
#include <string>
#include <string_view>

#include "common/byte_format.h"

namespace CLI {
class App;
}

namespace lockstep::cli {

enum class Exit { kPass = 0, kFail = 1, kRefused = 2, kUnchecked = 3, kInternal = 70 };

std::string_view verdict_name(Exit exit);

// A command's result. Commands print nothing on standard output themselves.
struct Outcome {
  Exit exit = Exit::kPass;
  std::string text;                      // Printed without --json.
  Json::Value json = Json::objectValue;  // Printed with --json, after `verdict` is added.
  std::string junit;                     // Written to the file that --junit names.
  bool silent = false;                   // Another process of the job reports.
  std::function<void()> after_report;
  Json::Value figures;  // What --html draws, beside what it takes from `json`.
};

// The exit code of an exception's kind, with its message as `error`. Call it while handling one.
Outcome outcome_of_current_exception();

Outcome error_outcome(Exit exit, const std::string& message);

struct Command {
  CLI::App* parser;
  std::function<Outcome()> run;
  bool judges = false;  // Takes --junit and --html.
};

// Each registers its subcommand and options. --json, --junit and --html are added for it.
Command add_verify(CLI::App& app);
Command add_train(CLI::App& app);
Command add_eval(CLI::App& app);
Command add_check(CLI::App& app);
Command add_diff(CLI::App& app);
Command add_fuzz(CLI::App& app);
Command add_repro(CLI::App& app);
Command add_lint(CLI::App& app);
Command add_describe(CLI::App& app);
Command add_ckpt(CLI::App& app);
Command add_doctor(CLI::App& app);

// Reports on standard error what long work is doing. It is silent for the first seconds, and then prints a
// line every few seconds at most, so it may be told of every small thing.
std::function<void(std::string_view)> make_progress();

}  // namespace lockstep::cli
