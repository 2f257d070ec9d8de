#include "oracles/diff/pairing.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/split.hpp>
#include <map>
#include <set>

namespace lockstep::oracles::diff {
namespace {

constexpr std::array<std::string_view, 7> kWrappers = {
    "module",          "_orig_mod",  "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
    "_forward_module", "base_layer", "_original_module"};
// A trainer may hold the model as an attribute, as Lightning and peft do.
constexpr int kDeepestPrefix = 3;

using Named = std::vector<std::pair<std::string, Place>>;

Named recorded_tensors(const Side& side) {
  const RunHeader& header = side.header();
  Named tensors;
  for (int group = 0; group < std::ssize(header.recipe.groups); ++group) {
    for (const ParameterSpec& spec : header.recipe.groups[group].parameters)
      tensors.push_back({bare_name(spec.name), {spec, group, spec.shape}});
  }
  const std::unique_ptr<Snapshot> first = side.reader.open_step(0);
  for (const std::string& name : header.frozen) {
    if (header.partial) break;  // A weight in no group may be one that is trained, but was left out.
    const Shape shape = first->stored_weight(name).value().shape();
    tensors.push_back({bare_name(name), {{name, shape}, kFrozen, shape}});
  }
  // Where a wrapper's word is what tells two tensors apart, it is the model's own.
  std::map<std::string, int> uses;
  for (const auto& tensor : tensors) ++uses[tensor.first];
  for (auto& [name, place] : tensors) {
    if (uses[name] > 1) name = place.stored.name;
  }
  return tensors;
}

Named without_prefix(Named tensors, int parts) {
  for (auto& tensor : tensors) {
    std::string& name = tensor.first;
    for (int i = 0; i < parts && name.find('.') != std::string::npos; ++i) name.erase(0, name.find('.') + 1);
  }
  return tensors;
}

// How many names both have. A list that has lost the distinction between two of its own counts for nothing.
size_t shared_names(const Named& a, const Named& b) {
  std::array<std::set<std::string_view>, 2> names;
  for (const auto& tensor : a) names[0].insert(tensor.first);
  for (const auto& tensor : b) names[1].insert(tensor.first);
  if (names[0].size() < a.size() || names[1].size() < b.size()) return 0;
  return std::count_if(names[0].begin(), names[0].end(), [&](auto name) { return names[1].contains(name); });
}

void drop_outer_prefix(std::array<Named, 2>& tensors) {
  std::array<Named, 2> best = tensors;
  size_t most = shared_names(tensors[0], tensors[1]);
  for (int parts = 1; parts <= kDeepestPrefix; ++parts) {
    for (const int side : {0, 1}) {
      std::array<Named, 2> tried = tensors;
      tried[side] = without_prefix(tensors[side], parts);
      const size_t shared = shared_names(tried[0], tried[1]);
      if (shared <= most) continue;
      most = shared;
      best = std::move(tried);
    }
  }
  tensors = std::move(best);
}

// Gives a tied head its embedding's name, and cuts stacks of experts into their matrices.
Named in_logical_form(const Named& tensors, const ModelSpec& model) {
  const ModelSpec single = model.in_form(ExpertForm::kSingle);
  const ModelSpec stacked = model.in_form(ExpertForm::kStacked);
  std::multimap<std::string, std::pair<ParameterSpec, StoredPlace>> parts;
  for (int64_t layer = 0; layer < model.layer_count; ++layer) {
    if (!model.is_sparse(layer)) continue;
    parts.insert({stacked.router(layer).name, {single.router(layer), {stacked.router(layer)}}});
    for (int64_t expert = 0; expert < model.experts.count; ++expert) {
      for (const ExpertMatrix matrix : {kExpertGate, kExpertUp, kExpertDown}) {
        const StoredPlace place = stacked.expert_matrix(layer, expert, matrix);
        parts.insert({place.stored.name, {single.expert_matrix(layer, expert, matrix).stored, place}});
      }
    }
  }
  const std::string embedding = model.parameters().front().name;
  const bool has_embedding = std::any_of(tensors.begin(), tensors.end(),
                                         [&](const auto& tensor) { return tensor.first == embedding; });
  Named result;
  for (const auto& [name, place] : tensors) {
    const auto [begin, end] = parts.equal_range(name);
    if (begin == end || begin->second.second.stored.shape != place.shape) {
      result.emplace_back(model.tied_head && !has_embedding && name == "lm_head.weight" ? embedding : name,
                          place);
      continue;
    }
    for (auto part = begin; part != end; ++part) {
      const auto& [logical, within] = part->second;
      result.push_back({logical.name, {place.stored, place.group, logical.shape, within.offset}});
    }
  }
  return result;
}

// The positions of a logical tensor that its trace holds.
std::vector<ElementSample::Run> held_runs(const ElementSample* sample, const Place& place) {
  const int64_t count = element_count(place.shape);
  if (sample == nullptr) return {{0, count}};
  std::vector<ElementSample::Run> runs;
  for (const ElementSample::Run& run : sample->runs()) {
    const ElementSample::Run inside = {std::max<int64_t>(0, run.begin - place.offset),
                                       std::min(count, run.end - place.offset)};
    if (inside.begin < inside.end) runs.push_back(inside);
  }
  return runs;
}

std::vector<Stretch> shared_stretches(const Sides& sides, const std::array<Place, 2>& places) {
  if (places[0].shape != places[1].shape) return {};
  const std::array samples = {sides[0].header().sample_of(places[0].stored.name),
                              sides[1].header().sample_of(places[1].stored.name)};
  const auto index = [&](int side, int64_t position) {
    position += places[side].offset;
    return samples[side] == nullptr ? position : samples[side]->count_before(position);
  };
  const std::array runs = {held_runs(samples[0], places[0]), held_runs(samples[1], places[1])};
  std::vector<Stretch> stretches;
  for (auto a = runs[0].begin(), b = runs[1].begin(); a != runs[0].end() && b != runs[1].end();) {
    const int64_t begin = std::max(a->begin, b->begin);
    const int64_t end = std::min(a->end, b->end);
    if (begin < end) stretches.push_back({begin, {index(0, begin), index(1, begin)}, end - begin});
    ++(a->end == end ? a : b);
  }
  return stretches;
}

}  // namespace

std::string bare_name(std::string_view name) {
  std::vector<std::string> parts;
  boost::algorithm::split(parts, name, [](char c) { return c == '.'; });
  std::erase_if(parts, [](const std::string& part) {
    return std::count(kWrappers.begin(), kWrappers.end(), part) > 0;
  });
  return fmt::format("{}", fmt::join(parts, "."));
}

Pairing pair_up(const Sides& sides) {
  std::array tensors = {recorded_tensors(sides[0]), recorded_tensors(sides[1])};
  drop_outer_prefix(tensors);
  const std::optional<ModelSpec>& model = (sides[0].header().model ? sides[0] : sides[1]).header().model;
  if (model && shared_names(tensors[0], tensors[1]) < std::min(tensors[0].size(), tensors[1].size())) {
    for (Named& named : tensors) named = in_logical_form(named, *model);
  }
  Pairing pairing;
  std::map<std::string, Place> unmatched(tensors[1].begin(), tensors[1].end());
  for (const auto& [name, place] : tensors[0]) {
    if (const auto twin = unmatched.extract(name)) {
      const std::array places = {place, twin.mapped()};
      pairing.pairs.push_back({name, places, shared_stretches(sides, places)});
    } else if (place.group != kFrozen) {
      pairing.alone[0].push_back({name, place.shape});
    }
  }
  for (const auto& [name, place] : unmatched) {
    if (place.group != kFrozen) pairing.alone[1].push_back({name, place.shape});
  }
  return pairing;
}

}  // namespace lockstep::oracles::diff
