#include "properties/subjects/examination.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "oracles/trace_check.h"

namespace lockstep::properties::subjects {
namespace {

namespace fs = std::filesystem;
using oracles::Verdict;

// By name: the shape and the group.
std::map<std::string, std::pair<Shape, const ParameterGroup*>> trained_by(const Recipe& recipe) {
  std::map<std::string, std::pair<Shape, const ParameterGroup*>> trained;
  for (const ParameterGroup& group : recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters)
      trained[parameter.name] = {parameter.shape, &group};
  }
  return trained;
}

// The trace's groups and their order tell where the shards lie. Each takes the settings that were asked for.
std::vector<ParameterGroup> groups_to_judge(const Recipe& stated, const Recipe& asked) {
  const auto require = [](bool holds) {
    if (!holds)
      throw InputError("trace.json: its groups do not hold the same parameters as those of recipe.json");
  };
  auto left = trained_by(asked);
  std::vector<ParameterGroup> groups;
  for (const ParameterGroup& own : stated.groups) {
    const ParameterGroup* wanted = nullptr;
    for (const ParameterSpec& parameter : own.parameters) {
      const auto found = left.extract(parameter.name);
      require(found && found.mapped().first == parameter.shape &&
              (!wanted || wanted == found.mapped().second));
      wanted = found.mapped().second;
    }
    if (wanted == nullptr) continue;
    ParameterGroup& group = groups.emplace_back(*wanted);
    group.parameters = own.parameters;
    if (own.optimizer != Optimizer::kMuon) continue;
    group.ns_precision = own.ns_precision;
    group.ns_method = own.ns_method;
  }
  for (const auto& [name, rest] : left) require(element_count(rest.first) == 0);  // Trainers may drop those.
  return groups;
}

// A trainer that misreads a setting would state it wrongly too, so the maths is the case's. The trace keeps
// what frameworks may choose for themselves: types, the loss scaler, and what becomes of unused parameters.
RunHeader header_to_judge(RunHeader trace, const RunHeader& asked) {
  const auto require_equal = [](const char* key, int64_t stated, int64_t wanted) {
    if (stated != wanted)
      throw InputError(fmt::format("trace.json: {} is {}, but the case has {}", key, stated, wanted));
  };
  require_equal("world_size", trace.world_size, asked.world_size);
  require_equal("steps", trace.steps, asked.steps);
  require_equal("micro_batches", trace.micro_batches, asked.micro_batches);
  Recipe recipe = asked.recipe;
  recipe.groups = groups_to_judge(trace.recipe, asked.recipe);
  recipe.types = trace.recipe.types;
  recipe.loss_scaling = trace.recipe.loss_scaling;
  recipe.unused = trace.recipe.unused;
  trace.recipe = std::move(recipe);
  trace.rates.clear();
  return trace;
}

// One fault shows in the state or in the update, as the optimizer has it.
std::string symptom_of(const oracles::Finding& finding) {
  constexpr std::array kOfUpdate = {"reduction", "exp_avg", "exp_avg_sq", "momentum"};
  if (!finding.cause.empty()) return finding.cause;
  const bool of_update = std::find(kOfUpdate.begin(), kOfUpdate.end(), finding.quantity) != kOfUpdate.end();
  return "wrong " + (of_update ? "update" : finding.quantity);
}

void fail(fuzz::Judgement& judgement, const std::string& symptom, const std::string& detail) {
  judgement.symptoms.emplace(symptom, detail);
  if (judgement.failed()) return;
  judgement.verdict = Verdict::kFail;
  judgement.kind = symptom;
  judgement.detail = detail;
}

void leave_unchecked(fuzz::Judgement& judgement, const std::string& why) {
  constexpr size_t kWidth = 140;
  judgement.verdict = Verdict::kUnchecked;
  judgement.detail = why;
  judgement.kind = fuzz::without_figures(why.substr(0, std::min(why.find('\n'), kWidth)));
}

// Findings without a cause often follow from an earlier one, so they count only if they come first.
void take_report(const oracles::Report& report, fuzz::Judgement& judgement) {
  if (report.verdict == Verdict::kUnchecked) leave_unchecked(judgement, report.reason);
  for (const oracles::Finding& finding : report.findings) {
    if (!judgement.failed() || !finding.cause.empty())
      fail(judgement, symptom_of(finding), fmt::format("{} {}", finding.quantity, fuzz::describe(finding)));
  }
  judgement.detectable_error = report.detectable_error;
  judgement.worst_ratio = report.worst_ratio;
}

}  // namespace

Examination examine(Subject& subject, const Run& run, const oracles::VerifierOptions& options,
                    const fs::path& trace_dir) {
  if (run.spec().forward_only || run.spec().restart || !run.spec().checkpoint.empty())
    throw InputError(
        "a subject trains from the first step to the last; drop forward_only, restart and checkpoint from "
        "the case");
  const engine::Setup& setup = run.setup();
  Examination result;
  fuzz::Judgement& judgement = result.judgement;
  judgement.precision = setup.recipe.types.compute;
  judgement.ranks = setup.plan.ranks;
  for (const engine::LogicalTensor& tensor : setup.table.tensors()) judgement.parameters += tensor.count;
  judgement.tokens = run.spec().shape.steps * setup.plan.global_batch_size() * setup.sample_length;

  const Answer answer = subject.train(run, [&](const fs::path& trace) {
    if (!trace_dir.empty() && fs::is_directory(trace))
      fs::copy(trace, trace_dir, fs::copy_options::recursive);
    try {
      const TraceReader reader(trace);
      result.report = oracles::verify_trace(reader, header_to_judge(reader.header(), run.header()), options);
      take_report(*result.report, judgement);
    } catch (const InputError& error) {
      fail(judgement, "bad trace", error.what());
    }
  });
  using enum Answer::Result;
  judgement.refused = answer.result == kRefused;
  if (answer.result == kRefused || answer.result == kUnchecked) leave_unchecked(judgement, answer.message);
  if (answer.result == kCrashed || answer.result == kHung) {
    const char* what = answer.result == kCrashed ? "crash" : "hang";
    fail(judgement, answer.where.empty() ? what : fmt::format("{}: {}", what, answer.where), answer.message);
  }
  return result;
}

}  // namespace lockstep::properties::subjects
