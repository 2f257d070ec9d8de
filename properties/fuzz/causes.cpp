#include "properties/fuzz/causes.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "properties/fuzz/generator.h"
#include "properties/subjects/features.h"

namespace lockstep::properties::fuzz {
namespace {

// These choose among whole implementations, which can have different bugs with the same symptom.
constexpr std::array<std::string_view, 4> kPathFeatures = {"stage", "precision", "optimizer", "offload"};

class Sorter {
 public:
  Sorter(const Space& space, const Triage& triage) : space_(space), triage_(triage) {
    for (size_t feature = 0; feature < space.features().size(); ++feature) {
      size_t value = 0;
      while (!space.allows(feature, value)) ++value;
      simplest_.push_back(value);
    }
  }

  std::vector<Cause> run(std::vector<Sighting> sightings) {
    // Simple cases shrink fastest. Every symptom gets its turn before any gets a second.
    const auto rank = [&](const Sighting& s) {
      return std::tuple(s.judgement.symptoms.size(), trigger_of(s.draw).size(), s.index);
    };
    std::stable_sort(sightings.begin(), sightings.end(),
                     [&](const Sighting& a, const Sighting& b) { return rank(a) < rank(b); });
    std::multimap<int64_t, const Sighting*> turns;
    for (const Sighting& sighting : sightings) turns.emplace(seen_[sighting.judgement.kind]++, &sighting);
    size_t done = 0;
    for (const auto& [turn, sighting] : turns) {
      ++causes_[place(*sighting)].cases;
      while (!uncovered_.empty()) {
        Sighting next = std::move(uncovered_.back());
        uncovered_.pop_back();
        next.index = sighting->index;
        ++causes_[place(next)].cases;
      }
      triage_.progress(
          fmt::format("traced {} of {} failures to {} causes", ++done, turns.size(), causes_.size()));
    }
    std::stable_sort(causes_.begin(), causes_.end(),
                     [](const Cause& a, const Cause& b) { return a.first.index < b.first.index; });
    return std::move(causes_);
  }

 private:
  // The features that are present, and not at their simplest value.
  std::vector<size_t> unusual(const Draw& draw) const {
    const std::vector<std::optional<size_t>> labels = space_.labels_of(draw);
    std::vector<size_t> features;
    for (size_t feature = 0; feature < labels.size(); ++feature) {
      if (labels[feature] && draw.values[feature] != simplest_[feature]) features.push_back(feature);
    }
    return features;
  }

  std::vector<size_t> trigger_of(const Draw& draw) const {
    std::vector<size_t> features = unusual(draw);
    std::erase_if(features, [&](size_t f) { return subjects::is_size(space_.features()[f].row.name); });
    return features;
  }

  // Absent features take their simplest value, so that equal cases have equal draws.
  Draw tidy(const Draw& draw) const {
    Draw result{simplest_, draw.seed};
    for (const size_t feature : unusual(draw)) result.values[feature] = draw.values[feature];
    return result;
  }

  Draw on_path_of(Draw draw, const Draw& other) const {
    for (const std::string_view name : kPathFeatures) {
      if (const std::optional<size_t> feature = space_.find(name))
        draw.values[*feature] = other.values[*feature];
    }
    return draw;
  }

  std::optional<Judgement> shows(const Draw& draw, const std::string& symptom) {
    const std::pair key(tidy(draw).values, draw.seed);
    if (!judged_.contains(key) && triage_.out_of_time()) return std::nullopt;
    if (!judged_.contains(key)) judged_[key] = triage_.judge(draw);
    for (const auto& [other, detail] : judged_[key].symptoms) {
      if (triage_.follows_new_symptoms && seen_.emplace(other, 0).second)
        uncovered_.push_back({0, draw, with_symptom(judged_[key], other)});
    }
    if (!judged_[key].symptoms.contains(symptom)) return std::nullopt;
    return with_symptom(judged_[key], symptom);
  }

  // The case must have all of the trigger, and the cause's smallest case must also fail on this case's path.
  bool explains(const Cause& cause, const Sighting& sighting) {
    const std::string& symptom = sighting.judgement.kind;
    const std::vector<size_t> own = trigger_of(sighting.draw);
    return cause.state == Cause::State::kShrunk && cause.first.judgement.kind == symptom &&
           std::includes(own.begin(), own.end(), cause.trigger.begin(), cause.trigger.end()) &&
           shows(on_path_of(cause.smallest.draw, sighting.draw), symptom);
  }

  // A subject's cases are slow, so whole blocks of features are dropped before single ones are tried.
  Sighting shrunk(const Sighting& sighting) {
    Sighting best{sighting.index, tidy(sighting.draw), sighting.judgement};
    const auto take = [&](const Draw& draw) {
      const std::optional<Judgement> judgement = shows(draw, sighting.judgement.kind);
      if (judgement) best = {sighting.index, draw, *judgement};
      return judgement.has_value();
    };
    for (size_t width = unusual(best.draw).size() / 3; width > 1; width /= 2) {
      const std::vector<size_t> features = unusual(best.draw);
      for (size_t begin = 0; begin < features.size(); begin += width) {
        Draw draw = best.draw;
        for (size_t i = begin; i < std::min(begin + width, features.size()); ++i)
          draw.values[features[i]] = simplest_[features[i]];
        take(on_path_of(draw, best.draw));
      }
    }
    shrink(space_, Draw(best.draw), take);
    return best;
  }

  size_t place(const Sighting& sighting) {
    for (size_t i = 0; i < causes_.size(); ++i) {
      if (explains(causes_[i], sighting)) return i;
    }
    Cause cause{Cause::State::kUnshrunk, sighting, sighting};
    if (!triage_.out_of_time()) {
      cause.state =
          shows(sighting.draw, sighting.judgement.kind) ? Cause::State::kShrunk : Cause::State::kIntermittent;
    }
    if (cause.state == Cause::State::kShrunk) {
      cause.smallest = shrunk(sighting);
      if (triage_.out_of_time()) cause.state = Cause::State::kUnshrunk;
    }
    if (cause.state == Cause::State::kShrunk) cause.trigger = trigger_of(cause.smallest.draw);
    const auto same = std::find_if(causes_.begin(), causes_.end(), [&](const Cause& other) {
      const Draw& smallest = other.smallest.draw;
      return other.state == cause.state && other.first.judgement.kind == sighting.judgement.kind &&
             other.trigger == cause.trigger &&
             (cause.state != Cause::State::kShrunk ||
              on_path_of(smallest, cause.smallest.draw).values == smallest.values);
    });
    if (same != causes_.end()) return same - causes_.begin();
    causes_.push_back(std::move(cause));
    return causes_.size() - 1;
  }

  const Space& space_;
  const Triage& triage_;
  std::vector<size_t> simplest_;
  std::map<std::pair<std::vector<size_t>, uint64_t>, Judgement> judged_;
  std::map<std::string, int64_t> seen_;  // By symptom, how many sightings the search had.
  std::vector<Sighting> uncovered_;      // Of symptoms that first showed while another was shrunk.
  std::vector<Cause> causes_;
};

}  // namespace

Judgement with_symptom(Judgement judgement, const std::string& symptom) {
  judgement.kind = symptom;
  judgement.detail = judgement.symptoms.at(symptom);
  return judgement;
}

std::vector<Cause> group_by_cause(const Space& space, std::vector<Sighting> sightings, const Triage& triage) {
  return Sorter(space, triage).run(std::move(sightings));
}

std::string trigger_text(const Space& space, const Cause& cause) {
  std::vector<std::string> terms;
  for (const size_t feature : cause.trigger) {
    const std::string_view name = space.features()[feature].row.name;
    terms.push_back(fmt::format("{}={}", name, space.label_of(cause.smallest.draw, name)));
  }
  return fmt::format("{}", fmt::join(terms, ","));
}

}  // namespace lockstep::properties::fuzz
