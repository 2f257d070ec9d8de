// The options with which verify and fuzz take an outside trainer in place of lockstep's engine.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cli/command.h"
#include "properties/subjects/subject.h"

namespace lockstep::cli {

struct SubjectChoice {
  std::string name;
  std::string command;
  std::optional<double> timeout_seconds;

  bool given() const { return !name.empty() || !command.empty(); }
};

// Call it after --backend is added.
void add_subject_options(CLI::App& parser, SubjectChoice& choice);

std::shared_ptr<properties::subjects::Subject> launch_subject(const SubjectChoice& choice);

}  // namespace lockstep::cli
