#include "properties/fuzz/properties.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <regex>

#include "common/json.h"
#include "common/random.h"
#include "properties/fault.h"
#include "properties/fuzz/agreement.h"
#include "properties/fuzz/edges.h"
#include "properties/fuzz/variants.h"
#include "properties/naming.h"
#include "properties/verification.h"

namespace lockstep::properties::fuzz {
namespace {

using oracles::Verdict;

// One case on its way through the properties.
class Trial {
 public:
  explicit Trial(const Bench& bench) : bench_(bench) {}

  Judgement run(const Case& spec, std::span<const Property> others) {
    static constexpr Property kResume = Property::kResume;
    if (spec.restart) others = std::span(&kResume, spec.restart->reshards() ? 0 : 1);
    try {
      const Run run(spec, bench_.bug);
      check_reference(run, /*keep_records=*/!others.empty());
      for (const Property property : others) {
        if (bench_.from_root(result_.failed()) != 0) break;
        checking_ = property;
        check(run);
      }
    } catch (const InputError& error) {
      if (checking_ == Property::kReference) checking_ = Property::kAccepted;
      fail("refused", error.what());
    } catch (const RunFailure& error) {
      if (bench_.job) throw;
      const std::string message = error.what();
      fail(message.substr(0, message.find(' ')), message);  // "race", "hang" or "collective".
    } catch (const UnavailableError&) {
      throw;
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      if (bench_.job) throw;
      // Or a planted bug would be blamed for our own defect.
      if (bench_.bug != nullptr && judge(spec, others, {bench_.backend}).internal) throw;
      fail("internal error",
           fmt::format("{}: {}", boost::core::demangle(typeid(error).name()), error.what()));
      result_.internal = true;
    }
    return std::move(result_);
  }

 private:
  Runner runner(const Run& run) const { return bench_.job ? bench_.job : run.simulator(/*threads=*/1); }

  void fail(std::string kind, const std::string& detail) {
    result_.verdict = Verdict::kFail;
    result_.property = checking_;
    result_.kind = std::move(kind);
    result_.detail = changes_.empty() ? detail : fmt::format("with {}: {}", changes_, detail);
  }

  void fail_if(const char* kind, const std::string& difference) {
    if (!difference.empty()) fail(kind, difference);
  }

  Verification::Result verify(const Run& run, const Verification::Observer& observer) {
    Verification::Result result =
        Verification(run, {.required_checks = {run.spec().forward_only ? "forward" : "backward"}})
            .execute(runner(run), observer);
    if (result.report.verdict == Verdict::kFail) {
      const oracles::Finding& first = result.report.findings.front();
      fail(first.cause.empty() ? first.quantity : fmt::format("{} ({})", first.quantity, first.cause),
           describe(first));
    }
    return result;
  }

  void check_reference(const Run& run, bool keep_records) {
    const engine::Setup& setup = run.setup();
    result_.precision = setup.recipe.types.compute;
    const std::optional<Restart>& restart = run.spec().restart;
    result_.ranks = std::max(setup.plan.ranks, restart ? restart->ranks.value_or(1) : 1);
    for (const engine::LogicalTensor& tensor : setup.table.tensors()) result_.parameters += tensor.count;
    std::vector<StepFacts> facts;
    const Verification::Observer keep = keep_records ? recorded_.keeper(run) : nullptr;
    const Verification::Result result =
        verify(run, [&](int64_t step, const MemorySnapshot& before, const MemorySnapshot& after) {
          if (!restart || !restart->reshards() || step < restart->step) facts.emplace_back(setup, before);
          if (keep) keep(step, before, after);
        });
    if (!result_.failed() &&
        (result.report.verdict == Verdict::kUnchecked || result.job.loss_scale_exhausted)) {
      result_.verdict = Verdict::kUnchecked;
      result_.detail = result.job.loss_scale_exhausted ? "gradients overflow at the smallest loss scale"
                                                       : result.report.reason;
      result_.kind = without_figures(result_.detail);
    }
    if (facts.empty()) return;  // Another rank's process.
    for (const Edge& edge : edges())
      result_.reached.push_back(edge.reached({setup, result.job.steps, facts, result.report, restart}));
    result_.tokens = std::ssize(result.job.steps) * setup.plan.global_batch_size() * setup.sample_length;
    result_.detectable_error = result.report.detectable_error;
    result_.worst_ratio = result.report.worst_ratio;
  }

  void check(const Run& run) {
    switch (checking_) {
      case Property::kPlans:
        if (run.spec().forward_only) return;  // It has no gradient to compare.
        return check_plan(with_other_plan(run, /*keep_ranks=*/bool(bench_.job)));
      case Property::kOverlap:
        return check_bits(with_overlap_flipped(run));
      case Property::kMemory:
        return check_bits(with_other_residency(run));
      case Property::kReplay:
        return check_bits(
            {parse_case(parse_json(to_json_text(to_json(run.spec())), "saved case"), "saved case"),
             "the case saved and read again"});
      case Property::kGuards:
        return check_guard(run);
      case Property::kFaults:
        return fail_if("disguised", disguise_of_injected_fault(run).value_or(""));
      case Property::kNames:
        return fail_if("misread", check_names(run.spec().seed, bench_.bug).value_or(""));
      case Property::kResume:
        return check_bits(without_restart(run));
      case Property::kReference:
      case Property::kAccepted:
        return;
    }
  }

  void check_plan(const Variant& variant) {
    changes_ = variant.changes;
    Recorded other;
    const Run run(variant.spec, bench_.bug);
    verify(run, other.keeper(run));
    if (!result_.failed() && !other.records.empty())
      fail_if("disagreement", find_disagreement(recorded_, other));
  }

  void check_bits(const Variant& variant) {
    changes_ = variant.changes;
    const Run run(variant.spec, bench_.bug);
    Recorded other;
    engine::Job job = run.job();
    job.on_record = other.keeper(run);
    run.execute(job, runner(run));
    fail_if("changed bits", find_changed_bits(recorded_, other));
  }

  void check_guard(const Run& run) {
    const Breach& breach =
        breaches()[RandomStream(run.spec().seed, "breach").below(0, std::ssize(breaches()))];
    const Variant variant = with_breach(run.spec(), breach);
    changes_ = variant.changes;
    runner(run)([&](engine::Device&, engine::Communicator& communicator) {
      std::string answer = "accepts it";
      try {
        const Run invalid(variant.spec, bench_.bug);
      } catch (const InputError& error) {
        answer = error.guard() == breach.guard ? "" : fmt::format("refuses it otherwise: {}", error.what());
      }
      communicator.collect({{answer, Tensor::scalar(0)}}, [&](int rank, const engine::Parcel& parcel) {
        if (parcel.key.empty() || result_.failed()) return;
        fail(std::string(breach.guard),
             fmt::format("{} should fire, but rank {} {}", breach.guard, rank, parcel.key));
      });
    });
  }

  const Bench& bench_;
  Property checking_ = Property::kReference;
  std::string changes_;  // Of the variant that is running.
  Recorded recorded_;
  Judgement result_;
};

}  // namespace

std::string without_figures(const std::string& text) {
  static const std::regex figure(R"(\b(\d[\d.e+-]*|inf)\b)");
  return std::regex_replace(text, figure, "N");
}

std::string describe(const oracles::Finding& finding) {
  return fmt::format("at step {}{}{}, an error of {:.3g} against a bound of {:.3g}{}{}", finding.step,
                     finding.parameter.empty() ? "" : " in ", finding.parameter, finding.error, finding.bound,
                     finding.explanation.empty() ? "" : ": ", finding.explanation);
}

int64_t Bench::from_root(int64_t value) const {
  if (!job) return value;
  return static_cast<int64_t>(
      sum_over_ranks(job, [&](int rank) { return rank == 0 ? static_cast<double>(value) : 0; }));
}

Judgement judge(const Case& spec, std::span<const Property> others, const Bench& bench) {
  return Trial(bench).run(spec, others);
}

}  // namespace lockstep::properties::fuzz
