#include "cli/export.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "cli/run_options.h"
#include "common/checkpoint/disk.h"
#include "common/checkpoint/export.h"
#include "common/checkpoint/run_folder.h"
#include "common/error.h"
#include "common/json.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::array kCompanions = {"tokenizer.json",
                                    "tokenizer.model",
                                    "tokenizer_config.json",
                                    "vocab.json",
                                    "merges.txt",
                                    "added_tokens.json",
                                    "special_tokens_map.json",
                                    "chat_template.jinja",
                                    "generation_config.json"};

struct ExportOptions {
  std::string source;
  std::string out;
  std::string precision;
};

std::vector<std::string> copy_companions(const fs::path& from, const fs::path& to) {
  std::vector<std::string> copied;
  std::error_code error;
  for (const char* name : kCompanions) {
    if (from.empty() || !fs::is_regular_file(from / name, error)) continue;
    fs::copy_file(from / name, to / name, error);
    checkpoint::require_success(error, "copy", from / name);
    copied.emplace_back(name);
  }
  return copied;
}

Outcome run_export(const ExportOptions& options) {
  const Checkpoint source(checkpoint::newest_checkpoint(options.source));
  const Manifest& manifest = source.manifest();
  const DType dtype = options.precision.empty() ? manifest.precision : parse_precision(options.precision);
  std::error_code error;
  fs::create_directories(options.out, error);
  checkpoint::require_success(error, "create", options.out);
  const checkpoint::FolderLock lock(options.out, checkpoint::FolderLock::Role::kVisitor);
  if (!checkpoint::entries_of(options.out).empty())
    throw InputError(
        fmt::format("{} is not empty, and nothing is overwritten; name a new folder", options.out));
  std::vector<std::string> copied;
  try {
    copied = copy_companions(manifest.model_folder, options.out);
    export_model(source, options.out, dtype);
  } catch (const InputError&) {  // So that the same command can be run again.
    for (const fs::directory_entry& entry : checkpoint::entries_of(options.out))
      fs::remove(entry.path(), error);
    throw;
  }
  Outcome outcome;
  outcome.json["checkpoint"] = source.folder().string();
  outcome.json["step"] = manifest.counters.step;
  outcome.json["precision"] = std::string(name_of(dtype));
  outcome.json["copied"] = to_json_list(copied);
  outcome.text =
      fmt::format("exported {}, at step {}, to {} in {}, {}\n", source.folder().string(),
                  manifest.counters.step, options.out, name_of(dtype),
                  copied.empty() ? "without a tokeniser" : fmt::format("with {}", fmt::join(copied, ", ")));
  return outcome;
}

}  // namespace

Command add_export(CLI::App& ckpt) {
  const auto options = std::make_shared<ExportOptions>();
  CLI::App* parser = ckpt.add_subcommand("export", "Write a checkpoint's model as a Hugging Face folder");
  parser
      ->add_option("DIR", options->source, "A checkpoint of `train`, or its --out folder for the newest one")
      ->required();
  parser->add_option("OUT", options->out, "A new or empty folder")->required();
  parser->add_option("--precision", options->precision, "fp64, fp32, bf16 or fp16; by default the run's")
      ->type_name("TYPE");
  parser->footer("Example: lockstep ckpt export run model");
  return {parser, [options] { return run_export(*options); }};
}

}  // namespace lockstep::cli
