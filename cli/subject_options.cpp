#include "cli/subject_options.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "common/error.h"
#include "properties/fuzz/campaign.h"

namespace lockstep::cli {

void add_subject_options(CLI::App& parser, SubjectChoice& choice) {
  CLI::Option* name =
      parser.add_option("--subject", choice.name, "Train with this framework, in place of lockstep's engine")
          ->check(CLI::IsMember({"deepspeed", "fsdp2", "ddp"}))
          ->excludes("--backend");
  parser
      .add_option("--subject-cmd", choice.command,
                  "Or with your own trainer, which this shell command starts")
      ->type_name("CMD")
      ->check([](const std::string& command) { return command.empty() ? "the command is empty" : ""; })
      ->excludes(name, "--backend");
  parser
      .add_option("--subject-timeout", choice.timeout_seconds,
                  "Seconds after which a subject's case counts as hung; 60 by default")
      ->check(CLI::Range(1e-3, 1e6));
}

std::shared_ptr<properties::subjects::Subject> launch_subject(const SubjectChoice& choice) {
  using properties::fuzz::for_shell;
  properties::subjects::SubjectOptions options{choice.command, "--subject-cmd " + for_shell(choice.command)};
  if (!choice.name.empty()) {
    options = {fmt::format(R"(exec "${{LOCKSTEP_PYTHON:-python3}}" -m lockstep.subjects {})", choice.name),
               "--subject " + choice.name};
  }
  options.case_seconds = choice.timeout_seconds.value_or(options.case_seconds);
  options.start_seconds = std::max(options.start_seconds, options.case_seconds);
  try {
    return std::make_shared<properties::subjects::Subject>(options);
  } catch (const UnavailableError& error) {
    if (choice.name.empty()) throw;
    throw UnavailableError(fmt::format(
        "{}\n{} needs a Python with lockstep, transformers and that framework installed; put it on "
        "PATH as python3, or name it in LOCKSTEP_PYTHON",
        error.what(), options.option));
  }
}

}  // namespace lockstep::cli
