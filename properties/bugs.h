// Publicly reported bugs of other trainers, re-created around our engine to prove that the harness can fail.
// The engine itself holds none of their code.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/case.h"
#include "common/checkpoint/number.h"
#include "engine/job.h"

namespace lockstep::properties {

// One rank's place in a run.
struct Seat {
  const engine::Setup& setup;
  const Recipe& asked;  // What the user configured, which `setup.recipe` is unless the bug misreads it.
  engine::Device& device;
  engine::Communicator& communicator;
  const engine::Job* job = nullptr;
};

using MetricReader = std::optional<checkpoint::Number> (*)(const std::string& name,
                                                           const std::string& monitor);

struct Plant {
  // Whether the report's conditions hold. Elsewhere the engine runs untouched.
  bool (*applies)(const Recipe&, const Plan&) = nullptr;
  // Runs the rank's code behind wrappers of its device and communicator. Optional.
  void (*run)(const Seat&, const engine::RankMain&) = nullptr;
  // Changes the recipe that the engine gets, but not the one that the oracles get. Optional.
  void (*misread)(Recipe&) = nullptr;
  // Stands in for the parser of checkpoints' names. Optional.
  MetricReader read_metric = nullptr;
  // Stand in for the checkpoint's reader. Optional.
  std::unique_ptr<Checkpoint> (*open_to_resume)(const std::filesystem::path&) = nullptr;
  std::unique_ptr<Checkpoint> (*open_to_export)(const std::filesystem::path&) = nullptr;
};

struct Bug {
  std::string_view name;
  std::string_view url;  // Of its report.
  std::string_view fault;
  // How it departs from the report, if it is only an analogue.
  std::string_view caveat;
  const Plant* plant = nullptr;
  // A small run that shows it: a case file's keys, over those that example_case() starts from.
  std::string_view example;
};

std::span<const Bug> bugs();

// Throws InputError for an unknown name.
const Bug& find_bug(std::string_view name);

Case example_case(const Bug& bug);

}  // namespace lockstep::properties
