#include "properties/fuzz/generator.h"

#include <rapidcheck.h>

#include "common/random.h"

namespace lockstep::properties::fuzz {
namespace {

constexpr int64_t kTickets = 1 << 30;

struct Candidate {
  Draw draw;
  // The last feature that was simplified. Shrinking goes on after it, since those before it have just been
  // tried.
  size_t cursor = 0;
};

size_t pick(const Space& space, size_t feature, int64_t ticket) {
  const std::vector<Feature::Value>& values = space.features()[feature].values;
  const auto weight = [&](size_t value) { return space.allows(feature, value) ? values[value].weight : 0; };
  double total = 0;
  for (size_t value = 0; value < values.size(); ++value) total += weight(value);
  double rest = total * static_cast<double>(ticket) / kTickets;
  size_t value = 0;
  for (; rest >= weight(value); ++value) rest -= weight(value);
  return value;
}

rc::Seq<Candidate> simpler(const Space& space, const Candidate& from) {
  const std::vector<std::optional<size_t>> labels = space.labels_of(from.draw);
  std::vector<Candidate> candidates;
  for (size_t turn = 1; turn <= labels.size(); ++turn) {
    const size_t feature = (from.cursor + turn) % labels.size();
    for (size_t value = 0; labels[feature] && value < from.draw.values[feature]; ++value) {
      if (!space.allows(feature, value)) continue;
      candidates.push_back({from.draw, feature});
      candidates.back().draw.values[feature] = value;
    }
  }
  return rc::seq::fromContainer(std::move(candidates));
}

}  // namespace

Draw generate(const Space& space, uint64_t seed, int64_t index) {
  const size_t count = space.features().size();
  const std::vector<int64_t> tickets =
      rc::gen::container<std::vector<int64_t>>(count + 1, rc::gen::inRange<int64_t>(0, kTickets))(
          rc::Random(RandomStream(seed, "cases").bits(index)), rc::kNominalSize)
          .value();
  Draw draw{.seed = static_cast<uint64_t>(tickets.back())};
  for (size_t feature = 0; feature < count; ++feature)
    draw.values.push_back(pick(space, feature, tickets[feature]));
  return draw;
}

Draw shrink(const Space& space, const Draw& from, const std::function<bool(const Draw&)>& fails) {
  const auto still_fails = [&](const Candidate& candidate) { return fails(candidate.draw); };
  Candidate best{from};
  // A restart goes first. Otherwise the fault may end up in its second leg alone, and keep it for ever.
  if (const std::optional<size_t> restart = space.find("checkpoint"); restart && from.values[*restart] > 0)
    best.cursor = *restart - 1;
  while (rc::Maybe<Candidate> found = rc::seq::filter(simpler(space, best), still_fails).next())
    best = *found;
  return best.draw;
}

}  // namespace lockstep::properties::fuzz
