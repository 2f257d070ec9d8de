#include "properties/fuzz/campaign.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <future>
#include <mutex>

#include "common/json.h"
#include "properties/fuzz/generator.h"
#include "properties/fuzz/last_words.h"
#include "properties/subjects/examination.h"

namespace lockstep::properties::fuzz {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Calls `work` with 0, 1, 2, ... until it returns false or throws.
void share_out(int threads, const std::function<bool(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> broken = false;
  const auto worker = [&] {
    try {
      while (!broken && work(next++)) {
      }
    } catch (...) {
      broken = true;
      throw;
    }
  };
  std::vector<std::future<void>> others(threads - 1);
  for (std::future<void>& other : others) other = std::async(std::launch::async, worker);
  worker();
  for (std::future<void>& other : others) other.get();
}

std::string replay_command(const fs::path& file, Property property, const Bug* bug) {
  const std::string path = for_shell(file);
  if (bug != nullptr && (property == Property::kReference || property == Property::kFaults))
    return fmt::format("lockstep repro {} --case {}", bug->name, path);
  if (property == Property::kReference) return "lockstep verify " + path;
  return fmt::format("lockstep fuzz --case {}{}", path, bug ? fmt::format(" --plant {}", bug->name) : "");
}

class Driver {
 public:
  Driver(const Space& space, const Bench& bench, const CampaignOptions& options)
      : space_(space),
        bench_(bench),
        options_(options),
        threads_(bench.job ? 1 : options.threads),
        campaign_{Tally(space, options.examples)} {}

  Campaign run() {
    const std::clock_t cpu_start = std::clock();
    share_out(threads_, [&](int64_t) { return try_next_case(); });
    campaign_.seconds = seconds_since(start_);
    if (options_.subject != nullptr) {
      trace_to_causes();
    } else {
      if (!bench_.job) campaign_.cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
      shrink_failures();
    }
    campaign_.search.seed = options_.seed;
    campaign_.search.digest = digest_of(space_, options_.seed, campaign_.search.drawn);
    campaign_.had_baseline = options_.baseline.has_value();
    campaign_.shrink_seconds = seconds_since(start_) - campaign_.seconds;
    if (options_.save_unchecked && options_.root) {
      for (const int64_t index : examples(&Tally::Precision::unchecked))
        campaign_.unchecked_files.push_back(save(generate(space_, options_.seed, index), "unchecked", index));
    }
    return std::move(campaign_);
  }

 private:
  Case case_of(const Draw& draw) const {
    Case spec = space_.case_of(draw);
    spec.backend = bench_.backend;
    return spec;
  }

  Judgement judge_draw(const Draw& draw, int64_t index) const {
    if (options_.subject != nullptr) {
      ++subject_runs_;
      return subjects::examine(*options_.subject, Run(case_of(draw)), {}).judgement;
    }
    const auto* name =
        std::find(kPropertyNames.begin(), kPropertyNames.end(), space_.label_of(draw, "property"));
    const auto property = static_cast<Property>(name - kPropertyNames.begin());
    const auto save_as_it_is = [&] {
      fmt::print(stderr, "The case that ended the run replays with: {}\n",
                 replay_command(save(draw, "case", index), property, bench_.bug));
    };
    const LastWords on_crash(save_as_it_is);
    try {
      return judge(case_of(draw), std::span(&property, property == Property::kReference ? 0 : 1), bench_);
    } catch (const std::exception&) {
      save_as_it_is();
      throw;
    }
  }

  // A race in a subject can pass in one run and fail in the next, or fail in another way. So if the baseline
  // has the symptom or the case, the two together are new only if they come together every time.
  bool is_known(const Draw& draw, int64_t index, const std::string& symptom) const {
    constexpr int kRepeats = 3;
    if (!options_.baseline) return false;
    if (options_.baseline->has(index, symptom)) return true;
    const bool may_be_race =
        options_.baseline->has_anywhere(symptom) || options_.baseline->failed.contains(index);
    if (options_.subject == nullptr || !may_be_race) return false;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      if (!judge_draw(draw, index).symptoms.contains(symptom)) return true;
    }
    return false;
  }

  bool try_next_case() {
    std::unique_lock lock(mutex_);
    Tally& tally = campaign_.tally;
    const bool done = (options_.interrupted != nullptr && *options_.interrupted) ||
                      (options_.cases && campaign_.search.drawn >= *options_.cases) ||
                      (options_.seconds && seconds_since(start_) >= *options_.seconds) ||
                      (options_.failures && tally.failed - tally.known_failures >= *options_.failures);
    if (bench_.from_root(done) != 0) return false;
    const int64_t index = campaign_.search.drawn++;
    lock.unlock();
    const Draw draw = generate(space_, options_.seed, index);
    const Judgement judgement = judge_draw(draw, index);
    std::set<std::string> fresh = symptoms_of(judgement);
    std::erase_if(fresh, [&](const std::string& symptom) { return is_known(draw, index, symptom); });
    lock.lock();
    tally.add(index, draw, judgement, /*known=*/judgement.failed() && fresh.empty());
    if (judgement.failed()) campaign_.search.failed[index] = symptoms_of(judgement);
    for (const auto& [symptom, detail] : judgement.symptoms) {
      if (fresh.contains(symptom)) sightings_.push_back({index, draw, with_symptom(judgement, symptom)});
    }
    report(
        fmt::format("{} cases judged, {} failed, {} unchecked", tally.judged, tally.failed, tally.unchecked));
    return true;
  }

  void trace_to_causes() {
    subjects::Subject& subject = *options_.subject;
    const Clock::time_point start = Clock::now();
    const auto out_of_time = [&] {
      return options_.shrink_seconds && seconds_since(start) >= *options_.shrink_seconds;
    };
    const Triage triage{[&](const Draw& draw) { return judge_draw(draw, 0); }, out_of_time,
                        [&](std::string_view doing) { report(doing); },
                        /*follows_new_symptoms=*/!options_.baseline};
    std::map<int64_t, int> uses;  // One case can lead to several causes.
    for (const Cause& cause : group_by_cause(space_, std::move(sightings_), triage)) {
      const int64_t index = cause.first.index;
      const int use = uses[index]++;
      Failure failure{index, cause.first.judgement, cause.smallest.judgement,
                      save(cause.smallest.draw, "case", index, use == 0 ? "" : fmt::format("-{}", use))};
      failure.replay = fmt::format("lockstep verify {} {}", for_shell(failure.file), subject.option());
      failure.cases = cause.cases;
      failure.state = cause.state;
      failure.trigger = trigger_text(space_, cause);
      if (cause.state == Cause::State::kShrunk) {
        const fs::path script = fs::path(failure.file).replace_extension(".py");
        report("trying " + script.string());
        const std::optional<bool> shows = subject.write_script(Run(case_of(cause.smallest.draw)), script);
        if (shows) failure.script = script;
        failure.script_shows_fault = shows.value_or(false);
      }
      campaign_.failures.push_back(std::move(failure));
    }
    campaign_.subject = subject.name();
    campaign_.subject_runs = subject_runs_;
    campaign_.subject_cpu_seconds = subject.stop();
  }

  void report(std::string_view doing) const {
    if (options_.root && options_.progress) options_.progress(doing);
  }

  // In order, which makes the first failures the same for any number of threads.
  std::vector<int64_t> examples(std::map<std::string, Tally::Group> Tally::Precision::*groups) const {
    std::vector<int64_t> indices;
    for (const auto& [type, precision] : campaign_.tally.precisions) {
      for (const auto& [kind, group] : precision.*groups)
        indices.insert(indices.end(), group.first_cases.begin(), group.first_cases.end());
    }
    std::sort(indices.begin(), indices.end());
    return indices;
  }

  void shrink_failures() {
    std::vector<int64_t> indices = examples(&Tally::Precision::failures);
    indices.resize(
        bench_.from_root(std::min(std::ssize(indices), options_.failures.value_or(std::ssize(indices)))));
    for (int64_t& index : indices) index = bench_.from_root(index);
    campaign_.failures.resize(indices.size());
    share_out(threads_, [&](int64_t i) {
      if (i >= std::ssize(indices)) return false;
      campaign_.failures[i] = shrink_case(indices[i]);
      const std::lock_guard lock(mutex_);
      report(fmt::format("shrank failure {} of {}", i + 1, indices.size()));
      return true;
    });
  }

  bool passes_without_bug(const Draw& draw) const {
    const Judgement judgement = judge(case_of(draw), {}, {bench_.backend, bench_.job});
    return bench_.from_root(judgement.verdict == oracles::Verdict::kPass) != 0;
  }

  // A simpler case counts only if it fails in the same way, so that shrinking stays with one fault. And it
  // must pass without a planted bug, to be of use as a regression case.
  Failure shrink_case(int64_t index) const {
    const Judgement drawn = judge_draw(generate(space_, options_.seed, index), index);
    Failure failure{index, drawn, drawn};
    const Draw smallest = shrink(space_, generate(space_, options_.seed, index), [&](const Draw& draw) {
      Judgement judgement = judge_draw(draw, index);
      if (bench_.from_root(judgement.failed() && judgement.kind == drawn.kind) == 0) return false;
      if (bench_.bug != nullptr && !passes_without_bug(draw)) return false;
      failure.shrunk = std::move(judgement);
      return true;
    });
    if (!options_.root) return failure;
    failure.file = save(smallest, "case", index);
    failure.replay = replay_command(failure.file, failure.shrunk.property, bench_.bug);
    return failure;
  }

  fs::path save(const Draw& draw, std::string_view prefix, int64_t index,
                std::string_view suffix = {}) const {
    std::error_code ignored;  // Writing the file reports the cause.
    fs::create_directories(options_.folder, ignored);
    fs::path file = options_.folder / fmt::format("{}-{}-{}{}.json", bench_.bug ? bench_.bug->name : prefix,
                                                  options_.seed, index, suffix);
    write_text_file(file, to_json_text(to_json(case_of(draw))) + "\n");
    return file;
  }

  const Space& space_;
  const Bench& bench_;
  const CampaignOptions& options_;
  const int threads_;
  const Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  Campaign campaign_;
  std::vector<Sighting> sightings_;
  mutable std::atomic<int64_t> subject_runs_ = 0;
};

}  // namespace

std::string for_shell(const std::string& text) {
  constexpr std::string_view kPlain = "/._-+";
  if (std::all_of(text.begin(), text.end(),
                  [&](unsigned char c) { return std::isalnum(c) || kPlain.find(c) != kPlain.npos; })) {
    return text;
  }
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

Campaign run_campaign(const Space& space, const Bench& bench, const CampaignOptions& options) {
  return Driver(space, bench, options).run();
}

}  // namespace lockstep::properties::fuzz
