#include "properties/subjects/examination.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "oracles/trace_check.h"

namespace lockstep::properties::subjects {
namespace {

namespace fs = std::filesystem;
using oracles::Verdict;

std::map<std::string, Shape> trained_shapes(const Recipe& recipe) {
  std::map<std::string, Shape> shapes;
  for (const ParameterGroup& group : recipe.groups) {
    for (const ParameterSpec& parameter : group.parameters) shapes[parameter.name] = parameter.shape;
  }
  return shapes;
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
  const std::map<std::string, Shape> trained = trained_shapes(trace.recipe);
  Recipe recipe = asked.recipe;
  for (ParameterGroup& group : recipe.groups) {  // A trainer may drop the parameters that have no elements.
    std::erase_if(group.parameters, [&](const ParameterSpec& parameter) {
      return element_count(parameter.shape) == 0 && !trained.contains(parameter.name);
    });
  }
  std::erase_if(recipe.groups, [](const ParameterGroup& group) { return group.parameters.empty(); });
  if (trained != trained_shapes(recipe))
    throw InputError("trace.json: its groups do not hold the same parameters as those of recipe.json");
  recipe.types = trace.recipe.types;
  recipe.loss_scaling = trace.recipe.loss_scaling;
  recipe.unused = trace.recipe.unused;
  if (const auto own = trace.recipe.muon_group(), wanted = recipe.muon_group(); own && wanted) {
    recipe.groups[*wanted].ns_precision = trace.recipe.groups[*own].ns_precision;
    recipe.groups[*wanted].ns_method = trace.recipe.groups[*own].ns_method;
  }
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
