#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <sstream>

#include "cli/export.h"
#include "common/checkpoint/disk.h"
#include "common/checkpoint/prune.h"
#include "common/checkpoint/words.h"
#include "common/error.h"
#include "common/file.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;
using checkpoint::Listed;
using checkpoint::ParsedName;

constexpr int64_t kMaxListBytes = int64_t{1} << 30;

struct CkptOptions {
  std::vector<std::string> names;
  std::string names_file;
  std::string folder;
  std::string monitor = "val_loss";
  std::optional<std::string> pattern;
  std::string mode;
  int64_t keep = 0;
  bool deletes = false;
  bool as_json = false;

  checkpoint::NameReader reader() const {
    if (monitor.empty()) throw InputError("--monitor is empty; give a key such as val_loss");
    return {monitor, pattern ? std::optional(checkpoint::NameTemplate(*pattern)) : std::nullopt};
  }
};

template <typename T>
Json::Value or_null(const std::optional<T>& value) {
  return value ? Json::Value(*value) : Json::Value();
}

// The optional members are there only when set, which keeps long lists small.
Json::Value to_json(const std::string& name, const ParsedName& parsed) {
  const auto& value = parsed.fields.value;
  Json::Value json;
  json["name"] = name;
  json["value"] = value ? std::visit([](auto number) { return Json::Value(number); }, *value) : Json::Value();
  json["step"] = or_null(parsed.fields.step);
  json["epoch"] = or_null(parsed.fields.epoch);
  json["last"] = parsed.last;
  if (parsed.fields.samples) json["consumed_samples"] = *parsed.fields.samples;
  if (parsed.version > 0) json["version"] = parsed.version;
  if (parsed.shard) json["shard"] = *parsed.shard;
  if (parsed.end) json["end"] = true;
  if (parsed.companion) json["companion"] = true;
  if (parsed.marker) json["marker"] = true;
  return json;
}

Json::Value to_json(const Listed& listed) {
  Json::Value json = to_json(listed.name, listed.parsed);
  json["paths"] = Json::arrayValue;
  for (const fs::path& part : listed.parts) json["paths"].append(part.string());
  json["unranked"] = listed.unranked.empty() ? Json::Value() : Json::Value(listed.unranked);
  return json;
}

std::string heading(const CkptOptions& options) {
  return fmt::format("{:>20} {:>10} {:>6}  name\n", options.monitor, "step", "epoch");
}

std::string row(std::string_view name, const checkpoint::Fields& fields, std::string_view remark) {
  const auto cell = [](const auto& value) { return value ? checkpoint::to_text(*value) : "-"; };
  return fmt::format("{:>20} {:>10} {:>6}  {}{}{}{}\n", cell(fields.value), cell(fields.step),
                     cell(fields.epoch), name, remark.empty() ? "" : "  (", remark,
                     remark.empty() ? "" : ")");
}

std::string_view role_of(const ParsedName& parsed) {
  return parsed.marker      ? "marker"
         : parsed.companion ? "companion"
         : parsed.last      ? "last"
         : parsed.end       ? "end"
                            : "";
}

Outcome empty_table(const CkptOptions& options) {
  Outcome outcome{Exit::kPass, heading(options)};
  outcome.json["checkpoints"] = Json::arrayValue;
  return outcome;
}

Outcome parse(const CkptOptions& options) {
  if (options.names.empty() && options.names_file.empty())
    throw InputError("give names, or --from FILE; see --help");
  const checkpoint::NameReader reader = options.reader();
  Outcome outcome = empty_table(options);
  const auto add = [&](const std::string& name) {
    const ParsedName parsed = reader.read_path(name);
    if (options.as_json) {
      outcome.json["checkpoints"].append(to_json(name, parsed));
    } else {
      outcome.text += row(name, parsed.fields, role_of(parsed));
    }
  };
  for (const std::string& name : options.names) add(name);
  if (options.names_file.empty()) return outcome;
  std::string text =
      read_whole_file(options.names_file == "-" ? "/dev/stdin" : options.names_file, kMaxListBytes);
  if (text.find('\0') != std::string::npos)
    throw InputError(options.names_file + ": not text in UTF-8: it holds NUL bytes");
  if (text.starts_with(checkpoint::kByteOrderMark)) text.erase(0, checkpoint::kByteOrderMark.size());
  std::replace(text.begin(), text.end(), '\r', '\n');
  std::istringstream lines(std::move(text));
  for (std::string line; std::getline(lines, line);) {
    line.erase(line.find_last_not_of(" \t") + 1);
    if (!line.empty()) add(line);
  }
  return outcome;
}

Outcome list(const CkptOptions& options) {
  Outcome outcome = empty_table(options);
  for (const Listed& listed : list_checkpoints(options.folder, options.reader())) {
    std::string remark = listed.unranked;
    if (!listed.named_by.empty())
      remark += fmt::format("{}{} names it", remark.empty() ? "" : "; ", listed.named_by);
    outcome.text += row(listed.name, listed.parsed.fields, remark);
    Json::Value& json = outcome.json["checkpoints"].append(to_json(listed));
    if (!listed.named_by.empty()) json["named_by"] = listed.named_by;
  }
  return outcome;
}

Outcome prune(const CkptOptions& options) {
  const checkpoint::NameReader reader = options.reader();
  std::optional<checkpoint::FolderLock> lock;
  if (options.deletes) lock.emplace(options.folder, checkpoint::FolderLock::Role::kVisitor);
  const auto mode = options.mode == "min" ? checkpoint::Mode::kMin : checkpoint::Mode::kMax;
  const std::vector<checkpoint::Decision> plan = plan_prune(options.folder, reader, mode, options.keep);
  if (options.deletes) carry_out(options.folder, plan);

  Outcome outcome = empty_table(options);
  outcome.json["deleted"] = options.deletes;
  Json::Value& going = outcome.json["remove"] = Json::arrayValue;
  bool any_ranked = false;
  for (const checkpoint::Decision& decision : plan) {
    const Listed& listed = decision.checkpoint;
    const std::string fate = options.deletes ? "REMOVED" : "TO REMOVE";
    outcome.text +=
        row(listed.name, listed.parsed.fields, decision.goes() ? fate : "kept: " + decision.kept_because);
    Json::Value& json = outcome.json["checkpoints"].append(to_json(listed));
    json["place"] = or_null(decision.place);
    json["kept_because"] = decision.goes() ? Json::Value() : Json::Value(decision.kept_because);
    if (decision.goes()) going.append(listed.name);
    any_ranked |= decision.place.has_value();
  }
  outcome.text += fmt::format("{} {} of {} checkpoints{}\n", options.deletes ? "removed" : "would remove",
                              going.size(), plan.size(),
                              !any_ranked                        ? "; none is ranked by " + options.monitor
                              : options.deletes || going.empty() ? ""
                                                                 : "; add --delete to do it");
  return outcome;
}

// With the options that all three share.
Command add_action(CLI::App& ckpt, const char* name, const char* description,
                   const std::shared_ptr<CkptOptions>& options, Outcome (*run)(const CkptOptions&)) {
  CLI::App* parser = ckpt.add_subcommand(name, description);
  parser->add_option("--monitor", options->monitor, "The metric's key; val_loss by default")
      ->type_name("KEY");
  parser
      ->add_option("--template", options->pattern,
                   "How the names were made, such as '{epoch}-{val_loss:.2f}'")
      ->type_name("T");
  return {parser, [=, &ckpt] {
            options->as_json = parser->count("--json") + ckpt.count("--json") > 0;
            return run(*options);
          }};
}

Command add_parse(CLI::App& ckpt, const std::shared_ptr<CkptOptions>& options) {
  Command command = add_action(ckpt, "parse", "Read the metric, step and epoch from names", options, parse);
  command.parser->add_option("NAME", options->names, "Names or paths, which need not exist");
  command.parser
      ->add_option("--from", options->names_file,
                   "Read names from this file, one a line; - is standard input")
      ->type_name("FILE");
  return command;
}

Command add_list(CLI::App& ckpt, const std::shared_ptr<CkptOptions>& options) {
  Command command = add_action(ckpt, "list", "List a folder's checkpoints, oldest first", options, list);
  command.parser->add_option("DIR", options->folder, "One run's folder")->required();
  return command;
}

Command add_prune(CLI::App& ckpt, const std::shared_ptr<CkptOptions>& options) {
  Command command =
      add_action(ckpt, "prune", "Say which checkpoints can go, and remove them if told to", options, prune);
  CLI::App& parser = *command.parser;
  parser.add_option("DIR", options->folder, "One run's folder")->required();
  parser.get_option("--monitor")->required()->description("The metric to rank by, or step");
  parser.add_option("--mode", options->mode, "Whether the lowest or the highest is best")
      ->check(CLI::IsMember({"min", "max"}))
      ->required();
  parser.add_option("--keep", options->keep, "How many of the best to keep; -1 keeps all")
      ->check(CLI::Range(int64_t{-1}, int64_t{1} << 40))
      ->required();
  parser.add_flag("--delete", options->deletes, "Remove the others; without it nothing is changed");
  parser.footer("Example: lockstep ckpt prune checkpoints --monitor val_loss --mode min --keep 3");
  return command;
}

}  // namespace

Command add_ckpt(CLI::App& app) {
  CLI::App* ckpt = app.add_subcommand(
      "ckpt", "Read the names of checkpoints, list and prune their folders, and export a model");
  ckpt->require_subcommand(1);
  const auto options = std::make_shared<CkptOptions>();
  const std::vector<Command> actions = {add_parse(*ckpt, options), add_list(*ckpt, options),
                                        add_prune(*ckpt, options), add_export(*ckpt)};
  for (const Command& action : actions) {
    action.parser->add_flag("--json")->description("Print one JSON object on standard output");
  }
  return {ckpt, [actions] {
            return std::find_if(actions.begin(), actions.end(),
                                [](const Command& action) { return action.parser->parsed(); })
                ->run();
          }};
}

}  // namespace lockstep::cli
