#include "oracles/update/zenflow_choices.h"

#include <fmt/core.h>

#include "common/error.h"
#include "oracles/causes.h"
#include "reference/optimizer.h"

namespace lockstep::oracles::update {
namespace {

using reference::Columns;

constexpr const char* kColumns = "zenflow_columns";

std::string gap_in(const Run& run) {
  const RunHeader& header = run.header;
  if (!run.has_zenflow) return "";
  if (!header.recipe.zenflow) {
    return "the config asks for DeepSpeed's ZenFlow, which is another algorithm than lockstep's; a trainer "
           "that follows lockstep's says so in a zenflow section of trace.json";
  }
  if (header.start_step > header.recipe.zenflow->warm_up_steps && header.recipe.zenflow->update_interval == 0)
    return "ZenFlow's vote can be followed only from its first step, and the record starts later";
  if (header.recipe.unused == Recipe::Unused::kSkip)
    return "ZenFlow is defined only for \"unused\": \"zero\"";
  if (header.partial && header.recipe.zenflow->update_interval == 0)
    return "ZenFlow's vote needs every matrix, and the record is partial";
  return "";
}

void require_shapes(const Snapshot& snapshot, const Parameter& parameter) {
  const auto refuse = [&](const std::string& key, const Tensor& tensor, const std::string& wanted) {
    throw InputError(fmt::format("{}: tensor {} is {} {}, but must be {}", snapshot.origin(0), key,
                                 name_of(tensor.dtype()), to_string(tensor.shape()), wanted));
  };
  const std::string sum_key = keys::state(keys::kAccumulated, parameter.name);
  const std::optional<Tensor> sum = snapshot.find(0, sum_key);
  if (sum && (sum->shape() != parameter.shape || !is_float(sum->dtype())))
    refuse(sum_key, *sum, "floats of shape " + to_string(parameter.shape));

  const std::string counts_key = keys::state(keys::kUpdates, parameter.name);
  const std::optional<Tensor> counts = snapshot.find(0, counts_key);
  if (!counts) return;
  const int64_t columns = Columns(parameter.shape).count();
  const std::vector<double> values = counts->values();
  if (counts->count() != columns ||
      !std::all_of(values.begin(), values.end(), [](double n) { return n >= 0 && n < 0x1p53; }))
    refuse(counts_key, *counts, fmt::format("{} counts, none below 0", columns));
}

// A selected column and a better one that is not, within one matrix; empty if rounding may explain the
// choice. `shared` is the part of each bound, relative to its score, by which all columns err alike.
std::optional<std::pair<int64_t, int64_t>> inversion(const std::vector<bool>& selected,
                                                     const ColumnScores& scores, double shared, int64_t begin,
                                                     int64_t end) {
  const auto edge = [&](int64_t j, double side) {
    const Scalar& score = scores.sums[j];
    return score.value + side * (score.bound - shared * score.value);
  };
  int64_t worst = -1, best = -1, first_zero = -1;
  for (int64_t j = begin; j < end; ++j) {
    if (scores.zeros_are_exact && scores.sums[j].value == 0) {
      if (selected[j] && first_zero >= 0) return std::pair(j, first_zero);
      if (!selected[j] && first_zero < 0) first_zero = j;
    }
    if (selected[j] && (worst < 0 || edge(j, 1) < edge(worst, 1))) worst = j;
    if (!selected[j] && (best < 0 || edge(j, -1) > edge(best, -1))) best = j;
  }
  if (worst < 0 || best < 0 || edge(worst, 1) >= edge(best, -1)) return std::nullopt;
  return std::pair(worst, best);
}

}  // namespace

ZenFlowChoices::ZenFlowChoices(const Run& run)
    : run_(run),
      settings_(run.header.recipe.zenflow.value_or(ZenFlow())),
      gap_(gap_in(run)),
      t_(run.header.start_step) {
  if (settings_.update_interval == 0 || reference::warms_up(settings_, t_)) return;
  window_ = (t_ - settings_.warm_up_steps) % settings_.update_interval;
  if (settings_.select_interval > 0) window_ = std::min(window_, t_ % settings_.select_interval);
}

bool ZenFlowChoices::takes(int parameter) const {
  return reference::is_adam(run_.group_of(parameter).optimizer) && run_.parameters[parameter].count > 0;
}

std::string ZenFlowChoices::missing_key(const Step& step) const {
  const bool defers = !reference::warms_up(settings_, t_);
  if (defers && !step.before->find(0, keys::kZenFlowBoundary)) return keys::kZenFlowBoundary;
  for (int p = 0; p < std::ssize(run_.parameters); ++p) {
    if (!takes(p)) continue;
    const std::string& name = run_.parameters[p].name;
    std::vector<std::string> state;
    for (const char* kind : {keys::kExpAvg, keys::kExpAvgSq, keys::kUpdates})
      state.push_back(keys::state(kind, name));
    if (defers && Columns(run_.parameters[p].shape).is_matrix) {
      if (!step.before->find(0, keys::zenflow_columns(name))) return keys::zenflow_columns(name);
      if (settings_.overlap &&
          !(step.before->find(0, keys::master(name)) && step.after->find(0, keys::master(name))))
        return keys::master(name);
      state.push_back(keys::state(keys::kAccumulated, name));
    }
    for (const std::string& key : state) {
      if (!step.after->find(0, key)) return key;
    }
  }
  return "";
}

std::vector<bool> ZenFlowChoices::read_columns(const Step& step, const Parameter& parameter) const {
  const Columns columns(parameter.shape);
  const bool whole = !columns.is_matrix || reference::warms_up(settings_, t_);
  std::vector<bool> selected(columns.count(), whole);
  if (whole) return selected;
  const std::string key = keys::zenflow_columns(parameter.name);
  const Tensor tensor = step.before->find(0, key).value();
  bool valid = !is_float(tensor.dtype()) && tensor.count() % columns.matrices == 0;
  const std::vector<int64_t> listed = valid ? tensor.values<int64_t>() : std::vector<int64_t>();
  const int64_t each = std::ssize(listed) / columns.matrices;
  for (int64_t i = 0; valid && i < std::ssize(listed); ++i) {
    valid = listed[i] > (i % each == 0 ? -1 : listed[i - 1]) && listed[i] < columns.each;
    if (valid) selected[i / each * columns.each + listed[i]] = true;
  }
  if (valid) return selected;
  throw InputError(fmt::format("{}: tensor {} must hold, for each matrix, ascending integers from 0 to {}",
                               step.before->origin(0), key, columns.each - 1));
}

std::shared_ptr<const ZenFlowStep> ZenFlowChoices::read(const Step& step, bool applied) {
  if (!run_.has_zenflow || !gap_.empty()) return nullptr;
  if (const std::string key = applied ? missing_key(step) : ""; !key.empty()) {
    gap_ = fmt::format("step {} lacks {}, without which ZenFlow cannot be followed", step.index, key);
    return nullptr;
  }
  auto now = std::make_shared<ZenFlowStep>();
  now->t = t_;
  if (!applied) {
    if (settings_.overlap) now->published = reference::Published::kOldWeight;
  } else if (!reference::warms_up(settings_, t_)) {
    const Tensor flag = step.before->find(0, keys::kZenFlowBoundary).value();
    if (flag.count() != 1 || (flag.item() != 0 && flag.item() != 1)) {
      throw InputError(fmt::format("{}: tensor {} must be a scalar, 0 or 1", step.before->origin(0),
                                   keys::kZenFlowBoundary));
    }
    now->boundary = flag.item() == 1;
    now->window = window_ + 1;
    now->needs_scores = reference::selects(settings_, t_) || settings_.update_interval == 0;
    now->published = reference::published(settings_, t_, now->boundary);
  }
  now->selected.resize(run_.parameters.size());
  for (int p = 0; p < std::ssize(run_.parameters); ++p) {
    if (!takes(p)) continue;
    const Parameter& parameter = run_.parameters[p];
    if (step.index == 0) require_shapes(*step.before, parameter);
    require_shapes(*step.after, parameter);
    now->selected[p] =
        applied ? read_columns(step, parameter) : std::vector<bool>(Columns(parameter.shape).count(), false);
  }
  return now;
}

std::optional<Finding> ZenFlowChoices::judge_columns(const Step& step, int parameter,
                                                     const ParameterMemory& memory) const {
  const Columns columns(run_.parameters[parameter].shape);
  const std::vector<bool>& selected = step.zenflow->selected[parameter];
  if (selected.empty() || !columns.is_matrix) return std::nullopt;
  const auto finding = [&](std::string explanation, double error = 1, double bound = 0) {
    return Finding{.step = step.index,
                   .parameter = run_.parameters[parameter].name,
                   .quantity = kColumns,
                   .error = error,
                   .bound = bound,
                   .cause = std::string(causes::kZenFlowColumns),
                   .explanation = std::move(explanation)};
  };
  if (!reference::selects(settings_, t_)) {
    if (!previous_ || selected == previous_->selected[parameter]) return std::nullopt;
    return finding("the columns change in a step that does not select");
  }
  const int64_t due = reference::selected_count(settings_.topk_ratio, columns.each);
  const int64_t found = std::count(selected.begin(), selected.end(), true) / columns.matrices;
  if (found != due) return finding(fmt::format("{} columns are selected, not {}", found, due));
  const double shared = memory.clip_factor.bound / memory.clip_factor.value;
  for (int64_t begin = 0; memory.scores && begin < columns.count(); begin += columns.each) {
    const auto pair = inversion(selected, *memory.scores, shared, begin, begin + columns.each);
    if (!pair) continue;
    const Scalar taken = memory.scores->sums[pair->first];
    const Scalar passed = memory.scores->sums[pair->second];
    std::string text =
        fmt::format("column {} is selected with a score of {:.6g}, but not column {} with {:.6g}",
                    pair->first - begin, taken.value, pair->second - begin, passed.value);
    if (passed.value == 0) return finding(std::move(text));
    return finding(std::move(text), 1 - taken.value / passed.value,
                   (taken.bound + passed.bound - shared * (taken.value + passed.value)) / passed.value);
  }
  return std::nullopt;
}

// Keeps the ballots that agree with the record, and says what is wrong if none does.
std::string ZenFlowChoices::follow_boundary(bool recorded) {
  const bool fixed = reference::is_fixed_boundary(settings_, t_);
  const bool may_pass = std::any_of(ballots_.begin(), ballots_.end(), [&](const Ballot& ballot) {
    return reference::vote_passes(settings_, ballot.eager);
  });
  std::vector<Ballot> open = ballots_;
  std::erase_if(open,
                [&](const Ballot& ballot) { return reference::vote_passes(settings_, ballot.reluctant); });
  const bool must_pass = open.empty() && !ballots_.empty();

  const bool resets = recorded && (may_pass || !fixed);
  if (recorded || !must_pass) ballots_ = recorded && !fixed ? std::vector<Ballot>() : std::move(open);
  if (settings_.update_interval == 0 && (resets || ballots_.empty())) ballots_.emplace_back();

  if (recorded) {
    if (fixed || may_pass) return "";
    return fmt::format("the unselected columns are updated, though {}", settings_.update_interval == 0
                                                                            ? "too few matrices voted"
                                                                            : "their window has not ended");
  }
  if (!fixed && !must_pass) return "";
  return fmt::format("the unselected columns are not updated, though {}",
                     fixed ? "their window ends" : "enough matrices voted");
}

void ZenFlowChoices::count_votes(const ZenFlowStep& now, const Memory& memory) {
  size_t index = 0;
  for (int p = 0; p < std::ssize(run_.parameters); ++p) {
    const Columns columns(run_.parameters[p].shape);
    if (!columns.is_matrix || !reference::is_adam(run_.group_of(p).optimizer)) continue;
    for (int64_t matrix = 0; matrix < columns.matrices; ++matrix, ++index) {
      Scalar selected, others;
      for (int64_t j = matrix * columns.each; memory[p].scores && j < (matrix + 1) * columns.each; ++j) {
        Scalar& sum = now.selected[p][j] ? selected : others;
        sum = {sum.value + memory[p].scores->sums[j].value, sum.bound + memory[p].scores->sums[j].bound};
      }
      // Either sum may be found as the total less the other.
      const double slack = 2 * summing_roundings(static_cast<double>(columns.each + now.window)) *
                           Rounding(run_.arithmetic).unit * (selected.value + others.value);
      selected.bound += slack;
      others.bound += slack;
      for (Ballot& ballot : ballots_) {
        if (index == ballot.eager.size()) {
          ballot.eager.emplace_back();
          ballot.reluctant.emplace_back();
        }
        const double ratio = settings_.topk_ratio;
        ballot.eager[index].add(ratio, selected.value - selected.bound, others.value + others.bound);
        ballot.reluctant[index].add(ratio, selected.value + selected.bound, others.value - others.bound);
      }
    }
  }
}

std::vector<Finding> ZenFlowChoices::judge(const Step& step, const Memory& memory) {
  std::vector<Finding> findings;
  if (!step.zenflow) return findings;
  const ZenFlowStep& now = *step.zenflow;
  if (!reference::warms_up(settings_, t_)) {
    if (std::string wrong = follow_boundary(now.boundary); !wrong.empty()) {
      findings.push_back({.step = step.index,
                          .quantity = keys::kZenFlowBoundary,
                          .error = 1,
                          .cause = std::string(causes::kZenFlowBoundary),
                          .explanation = std::move(wrong)});
    }
    for (int p = 0; p < std::ssize(run_.parameters); ++p) {
      if (std::optional<Finding> finding = judge_columns(step, p, memory[p])) findings.push_back(*finding);
      deferred_ |= std::find(now.selected[p].begin(), now.selected[p].end(), false) != now.selected[p].end();
    }
    if (settings_.update_interval == 0) count_votes(now, memory);
    saw_boundary_ |= now.boundary;
    window_ = now.boundary ? 0 : now.window;
  }
  previous_ = step.zenflow;
  ++t_;
  return findings;
}

}  // namespace lockstep::oracles::update
