#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "cli/judging.h"
#include "cli/junit.h"
#include "cli/launch.h"
#include "cli/subject_options.h"
#include "common/field.h"
#include "common/json.h"
#include "properties/fuzz/miniature.h"
#include "properties/fuzz/summary.h"
#include "properties/subjects/features.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;
namespace fuzz = properties::fuzz;

constexpr double kDefaultSeconds = 10;
constexpr double kDefaultSubjectSeconds = 60;
constexpr int kDefaultJobRanks = 2;

struct FuzzOptions {
  RunOptions run;
  fuzz::CampaignOptions campaign{.folder = "fuzz-failures"};
  std::vector<std::string> only;
  std::string plant;
  SubjectChoice subject;
  std::string baseline_file;
};

// What chooses the cases, beside the seed. A report holds it, so that --baseline need not be told again.
Json::Value choices_of(const FuzzOptions& options) {
  const RunOptions& run = options.run;
  Json::Value json = Json::objectValue;
  if (!options.only.empty()) json["only"] = to_json_list(options.only);
  if (!run.overrides.empty()) json["set"] = to_json_list(run.overrides);
  if (!run.model.empty()) json["model"] = run.model;
  if (!run.config.empty()) json["config"] = run.config;
  if (!run.precision.empty()) json["precision"] = run.precision;
  if (run.ranks) json["ranks"] = *run.ranks;
  if (run.sample_length) json["seq_len"] = *run.sample_length;
  return json;
}

// The command line comes first, for files that have moved.
void take_baseline(FuzzOptions& options) {
  const Json::Value report = read_json_file(options.baseline_file);
  const fuzz::Baseline& baseline =
      options.campaign.baseline.emplace(fuzz::parse_baseline(report, options.baseline_file));
  options.campaign.seed = baseline.seed;
  options.campaign.cases = baseline.drawn;
  const Field choices = Field(report, options.baseline_file)["search"]["options"];
  RunOptions& run = options.run;
  for (const auto& [key, words] : {std::pair("only", &options.only), {"set", &run.overrides}}) {
    if (!words->empty()) continue;
    for (const Field& word : choices[key].items()) words->push_back(word.text());
  }
  for (const auto& [key, text] :
       {std::pair("model", &run.model), {"config", &run.config}, {"precision", &run.precision}}) {
    if (text->empty() && choices[key].present()) *text = choices[key].text();
  }
  if (!run.ranks && choices["ranks"].present())
    run.ranks = static_cast<int>(choices["ranks"].integer(1, kMaxRanks));
  if (!run.sample_length && choices["seq_len"].present()) run.sample_length = choices["seq_len"].integer(1);
}

void require_same_cases(const fuzz::Space& space, const FuzzOptions& options) {
  const std::optional<fuzz::Baseline>& baseline = options.campaign.baseline;
  if (!baseline || baseline->digest == digest_of(space, baseline->seed, baseline->drawn)) return;
  throw InputError(fmt::format(
      "{}: its cases are not those that this run draws, since the options, the subject's features or "
      "lockstep's generators differ; run as it was run, or make a new baseline",
      options.baseline_file));
}

fuzz::Bench make_bench(const Site& site, const properties::Runner& runner, const properties::Bug* bug) {
  const Backend backend = site.run.spec().backend;
  return {backend, backend == Backend::kSim ? nullptr : runner, bug};
}

const properties::Bug* planted(const FuzzOptions& options) {
  return options.plant.empty() ? nullptr : &properties::find_bug(options.plant);
}

// An exception that a planted bug provokes is that bug's symptom. Any other is our own defect.
Exit exit_of(const fuzz::Judgement& failure, const FuzzOptions& options) {
  return failure.internal && options.plant.empty() ? Exit::kInternal : Exit::kFail;
}

Work prepare_replay(const FuzzOptions& options, const Site& site) {
  return [&options, site, bug = planted(options)](const properties::Runner& runner) {
    using enum fuzz::Property;
    const fuzz::Judgement judgement =
        fuzz::judge(site.run.spec(), std::array{kPlans, kOverlap, kMemory, kReplay, kGuards, kFaults, kNames},
                    make_bench(site, runner, bug));
    if (judgement.verdict == oracles::Verdict::kUnchecked)
      return error_outcome(Exit::kUnchecked, judgement.detail);
    Outcome outcome{Exit::kPass, "pass: every property holds\n"};
    outcome.json["failures"] = Json::arrayValue;
    if (judgement.failed()) {
      outcome.exit = exit_of(judgement, options);
      outcome.text = "fail " + to_text(judgement);
      outcome.json["failures"].append(to_json(judgement))["case"] = options.run.case_file;
    }
    const TestResult result{options.run.case_file, outcome.exit, outcome.text};
    outcome.junit = to_junit("lockstep fuzz", {&result, 1});
    return outcome;
  };
}

// `fit` narrows the space to what will train it.
fuzz::Miniature make_space(const FuzzOptions& options, const Case& job,
                           const std::function<void(fuzz::Space&)>& fit) {
  const RunOptions& run = options.run;
  fuzz::UserSetup setup{.ranks = job.backend == Backend::kSim ? run.ranks : job.shape.ranks};
  if (!run.model.empty()) setup.model = open_model(run.model);
  if (!run.config.empty()) setup.config = read_config(run.config);
  for (const std::string& assignment : run.overrides) {
    if (!setup.config)
      throw InputError("--set changes the file that --config names; give one, or use --only");
    apply_override(*setup.config, assignment);
  }
  if (!run.precision.empty()) setup.precision = parse_precision(run.precision);
  fuzz::Miniature miniature = fuzz::make_miniature(setup);
  if (run.sample_length) miniature.space.fix("length", *run.sample_length);
  fit(miniature.space);
  try {
    for (const std::string& word : options.only) miniature.space.keep_only(word);
  } catch (const InputError& error) {
    if (!options.subject.given()) throw;
    throw InputError(fmt::format("{}. A subject has only the values that its greeting names", error.what()));
  }
  require_same_cases(miniature.space, options);
  return miniature;
}

void add_mapping(const fuzz::Miniature& miniature, Outcome& outcome) {
  std::string text = "Your set-up was shrunk so that the same paths run:\n";
  outcome.json["mapping"] = Json::arrayValue;
  for (const fuzz::Miniature::Change& change : miniature.changes) {
    text += fmt::format("  {:<61} {} -> {}\n", change.key, excerpt(change.from), excerpt(change.to));
    Json::Value& entry = outcome.json["mapping"].append(Json::objectValue);
    entry["key"] = change.key;
    entry["from"] = change.from;
    entry["to"] = change.to;
  }
  text += "These were drawn for each case:\n";
  for (const fuzz::Feature& feature : miniature.space.features()) {
    text += fmt::format("  {:<17} {}\n", feature.row.name, fmt::join(feature.labels, ", "));
    outcome.json["drawn"][std::string(feature.row.name)] = to_json_list(feature.labels);
  }
  outcome.text = text + "\n" + outcome.text;
}

Outcome outcome_of(const fuzz::Campaign& campaign, const FuzzOptions& options) {
  const fuzz::Tally& tally = campaign.tally;
  Outcome outcome{Exit::kPass, to_text(campaign), to_json(campaign)};
  outcome.json["seed"] = options.campaign.seed;
  outcome.json["search"]["options"] = choices_of(options);
  std::string summary = fmt::format("{} of {} cases failed", tally.failed, tally.judged);
  if (campaign.had_baseline) summary += fmt::format(", {} of them as in the baseline", tally.known_failures);
  std::vector<TestResult> tests;
  for (const fuzz::Failure& failure : campaign.failures) {
    const Exit exit = exit_of(failure.shrunk, options);
    outcome.exit = std::max(outcome.exit, exit);
    tests.push_back({failure.file.filename(), exit, to_text(failure.shrunk) + "replay: " + failure.replay});
  }
  if (tally.judged == 0) {
    outcome.exit = Exit::kUnchecked;
    outcome.json["reason"] = summary = "no case could be judged";
  }
  tests.push_back({"all cases", outcome.exit, summary});
  outcome.junit = to_junit("lockstep fuzz", tests);
  outcome.text += fmt::format("\n{}: {}\n", verdict_name(outcome.exit), summary);
  return outcome;
}

// The folder is made only for a failure, and by then it is too late to refuse.
void require_writable(const fs::path& folder) {
  std::error_code ignored;
  fs::path existing = fs::absolute(folder, ignored);
  while (existing.has_relative_path() && !fs::exists(existing, ignored)) existing = existing.parent_path();
  if (fs::is_directory(existing, ignored) && access(existing.c_str(), W_OK | X_OK) == 0) return;
  throw InputError(fmt::format("failing cases could not be saved in \"{}\"; give --out a writable folder",
                               folder.string()));
}

// The first Ctrl-C ends the search, and leaves time to shrink and report. The second ends the process.
const std::atomic<bool>* catch_interrupt() {
  static std::atomic<bool> interrupted = false;
  std::signal(SIGINT, [](int) {
    interrupted = true;
    std::signal(SIGINT, SIG_DFL);
  });
  return &interrupted;
}

Work prepare_campaign(const FuzzOptions& options, const Site& site) {
  const properties::Bug* bug = planted(options);
  fuzz::CampaignOptions campaign = options.campaign;
  std::shared_ptr<properties::subjects::Subject> subject;
  const auto features = std::make_shared<properties::subjects::SubjectFeatures>();
  if (!campaign.cases && !campaign.seconds)
    campaign.seconds = options.subject.given() ? kDefaultSubjectSeconds : kDefaultSeconds;
  if (bug != nullptr && !campaign.failures) campaign.failures = 1;
  if (site.root) require_writable(campaign.folder);
  if (options.subject.given()) subject = launch_subject(options.subject);
  const fuzz::Miniature miniature = make_space(options, site.run.spec(), [&](fuzz::Space& space) {
    if (subject) features->fit(space, subject->features());
  });
  campaign.subject = subject.get();
  if (site.run.spec().backend == Backend::kSim) campaign.interrupted = catch_interrupt();
  campaign.threads = subject ? options.run.threads.value_or(1) : site.threads;
  campaign.root = site.root;
  campaign.progress = make_progress();
  return [&options, site, bug, campaign, miniature, subject, features](const properties::Runner& runner) {
    Outcome outcome =
        outcome_of(run_campaign(miniature.space, make_bench(site, runner, bug), campaign), options);
    if (!options.run.model.empty() || !options.run.config.empty()) add_mapping(miniature, outcome);
    return outcome;
  };
}

Outcome run_fuzz(FuzzOptions& options) {
  keep_freed_memory();
  if (!options.baseline_file.empty()) take_baseline(options);
  if (!options.run.case_file.empty())
    return launch(options.run, /*records=*/true,
                  [&](const Site& site) { return prepare_replay(options, site); });
  // The launch needs a case only for its back end and ranks.
  const fuzz::Space space;
  RunOptions job{.ranks = options.run.ranks,
                 .backend = options.run.backend,
                 .threads = options.run.threads,
                 .share_gpu = options.run.share_gpu};
  job.given_case = space.case_of({std::vector<size_t>(space.features().size())});
  job.given_case->shape.ranks = kDefaultJobRanks;
  return launch(job, /*records=*/true, [&](const Site& site) { return prepare_campaign(options, site); });
}

}  // namespace

Command add_fuzz(CLI::App& app) {
  const auto options = std::make_shared<FuzzOptions>();
  fuzz::CampaignOptions& campaign = options->campaign;
  const auto count = CLI::Range(int64_t{1}, int64_t{1} << 40);
  CLI::App* parser = app.add_subcommand("fuzz", "Verify many small random cases, and shrink those that fail");
  const std::array search = {
      parser
          ->add_option("--seconds", campaign.seconds,
                       "Search for this long; 10 by default, or 60 on a subject")
          ->check(CLI::Range(1e-3, 1e9)),
      parser->add_option("--cases", campaign.cases, "Draw this many cases")->check(count),
      parser
          ->add_option("--max-failures", campaign.failures, "Stop after this many; 1 by default with --plant")
          ->check(count),
      parser->add_option("--seed", campaign.seed, "Chooses the cases; 0 by default")
          ->check(CLI::NonNegativeNumber),
      parser->add_option("--only", options->only, "Every case uses these: zero, muon, bf16, stage=3, ...")
          ->type_name("FEATURE")
          ->delimiter(',')
          ->allow_extra_args(false),
      parser->add_option("--out", campaign.folder, "Where failing cases go; fuzz-failures by default")
          ->type_name("DIR"),
      parser
          ->add_option("--examples", campaign.examples,
                       "Failures to shrink of each kind and precision; 1 by default")
          ->check(count),
      parser->add_flag("--save-unchecked", campaign.save_unchecked, "Also save examples of unchecked cases")};
  parser->add_option("--plant", options->plant, "Plant a bug from `lockstep repro --list`")->type_name("BUG");
  add_shape_options(*parser, options->run);
  parser->get_option("--ranks")->description("Ranks of every case; by default drawn on sim, and otherwise 2");
  parser->get_option("--seq-len")->description("Tokens in a sample; drawn by default");
  parser->add_option("--backend", options->run.backend, "sim, cpu or cuda; sim by default")
      ->type_name("NAME");
  add_share_gpu_option(*parser, options->run);
  parser
      ->add_option("--threads", options->run.threads,
                   "All cores by default; or launches of a subject, 1 by default")
      ->check(CLI::Range(1, 1024));
  add_subject_options(*parser, options->subject);
  parser
      ->add_option("--shrink-seconds", campaign.shrink_seconds, "A limit for shrinking a subject's failures")
      ->check(CLI::Range(0.0, 1e9));
  parser
      ->add_option("--baseline", options->baseline_file,
                   "Rerun the cases of this --json report, and fail only on what is new")
      ->type_name("REPORT")
      ->excludes("--seconds", "--cases", "--seed");
  CLI::Option* replay =
      parser->add_option("--case", options->run.case_file, "Check every property of this one case")
          ->type_name("FILE");
  for (CLI::Option* option : search) replay->excludes(option);
  replay->excludes("--baseline");
  for (const char* subject : {"--subject", "--subject-cmd"})
    parser->get_option(subject)->excludes("--case", "--plant", "--examples");
  parser->footer("Example: lockstep fuzz --seconds 60 --only zero,muon");
  return {parser, [options] { return run_fuzz(*options); }, /*judges=*/true};
}

}  // namespace lockstep::cli
