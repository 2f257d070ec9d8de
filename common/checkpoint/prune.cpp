#include "common/checkpoint/prune.h"

#include <fmt/core.h>
#include <unistd.h>

#include <set>

#include "common/checkpoint/disk.h"
#include "common/checkpoint/links.h"
#include "common/error.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

// Two runs may use the very same names. Then they have two scores for one step.
bool disagree(const Fields& a, const Fields& b) {
  return a.step && a.step == b.step && a.epoch == b.epoch && a.samples == b.samples &&
         (is_better(a.value.value(), b.value.value(), Mode::kMin) ||
          is_better(a.value.value(), b.value.value(), Mode::kMax));
}

// `plan` is oldest first.
void require_one_run(const fs::path& folder, std::span<const Decision> plan) {
  const auto refuse = [&](const Listed& one, const Listed& other) {
    throw InputError(fmt::format(
        "{}: it mixes runs: {} and {} do not belong together, and one run's scores must not remove another's "
        "checkpoints; give each run its own folder, or give a --template that fits the names of one",
        folder.string(), one.name, other.name));
  };
  const Listed* first = nullptr;
  const Listed* previous = nullptr;  // Never a last, which NeMo names after an earlier step's validation.
  for (const Decision& decision : plan) {
    const Listed& other = decision.checkpoint;
    if (!other.sound || !other.parsed.fields.value) continue;
    // "last-epoch=3-val_loss=0.5" is named by its own template.
    if (other.parsed.last && other.run.find("last") != std::string::npos) continue;
    if (first == nullptr) first = &other;
    if (other.run != first->run) refuse(*first, other);
    if (other.parsed.last) continue;
    if (previous != nullptr && disagree(previous->parsed.fields, other.parsed.fields))
      refuse(*previous, other);
    previous = &other;
  }
}

// Pruning the folder above the runs is a mistake that should not look like success.
void refuse_folder_of_runs(const fs::path& folder, const NameReader& reader) {
  for (const fs::directory_entry& entry : entries_of(folder)) {
    for (const fs::path& inner : {entry.path(), entry.path() / "checkpoints"}) {
      if (::access(inner.c_str(), R_OK | X_OK) != 0 || type_of(inner) != fs::file_type::directory ||
          inner.filename().string().starts_with('.') || list_checkpoints(inner, reader).empty()) {
        continue;
      }
      throw InputError(fmt::format("{}: it holds no checkpoint itself; prune one run at a time, such as {}",
                                   folder.string(), inner.string()));
    }
  }
}

// A folder that is only named like a checkpoint may hold a whole run. Returns a checkpoint inside it.
std::string checkpoint_inside(const fs::path& path, const Fields& outer, const NameReader& reader) {
  if (type_of(path) != fs::file_type::directory) return {};
  if (::access(path.c_str(), R_OK | W_OK | X_OK) != 0)
    return path.filename().string() + ", which is protected";
  int tags = 0;
  for (const fs::directory_entry& entry : entries_of(path)) {
    std::string name = entry.path().filename();
    const fs::file_type type = type_of(entry);
    const ParsedName inner = reader.read(name);
    const Fields& fields = inner.fields;
    const bool is_tag = name.starts_with("global_step") && ++tags == 1;  // DeepSpeed counts for itself.
    const bool differs = inner.last || (fields.step && fields.step != outer.step) ||
                         (fields.epoch && fields.epoch != outer.epoch) ||
                         (fields.value && fields.value != outer.value);
    if (!is_tag && differs && could_be_checkpoint(inner, type)) return name;
    if (type != fs::file_type::directory) continue;
    if (std::string deeper = checkpoint_inside(entry.path(), outer, reader); !deeper.empty()) return deeper;
  }
  return {};
}

// Where no name says "last", this is the last.
const Decision* resume_point(std::span<const Decision> plan) {
  const auto newest = std::find_if(plan.rbegin(), plan.rend(), [](const Decision& decision) {
    return decision.checkpoint.sound && decision.checkpoint.resumed_by_step;
  });
  return newest == plan.rend() ? nullptr : &*newest;
}

std::string reason_to_spare(const fs::path& folder, const Listed& listed, const LinkTargets& links,
                            const NameReader& reader) {
  if (!listed.named_by.empty()) return listed.named_by + " names it";
  if (listed.parsed.end) return "it ends the run";
  for (const fs::path& part : listed.parts) {
    if (links.reach(part)) return "a symbolic link leads to it";
    const std::string inner = checkpoint_inside(folder / part, listed.parsed.fields, reader);
    if (!inner.empty()) return "it holds " + inner;
  }
  return {};
}

}  // namespace

std::vector<Decision> plan_prune(const fs::path& folder, const NameReader& reader, Mode mode, int64_t keep) {
  std::vector<Decision> plan;
  for (Listed& listed : list_checkpoints(folder, reader)) plan.push_back({std::move(listed)});
  if (plan.empty()) refuse_folder_of_runs(folder, reader);
  require_one_run(folder, plan);
  const Decision* newest = resume_point(plan);

  std::vector<Decision*> ranked;
  std::vector<Number> values;
  for (Decision& decision : plan) {
    const Listed& listed = decision.checkpoint;
    if (!listed.half_removed) decision.kept_because = listed.unranked;
    if (!listed.unranked.empty()) continue;
    ranked.push_back(&decision);
    values.push_back(*listed.parsed.fields.value);
  }
  const std::vector<size_t> order = best_first(values, mode);
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    Decision& decision = *ranked[order[place]];
    decision.place = place + 1;
    if (!is_better(values[order[0]], values[order[place]], mode)) {
      decision.kept_because = place == 0 ? "it is the best" : "it ties with the best";
    } else if (keep < 0 || place < keep) {
      decision.kept_because = keep < 0 ? "all are kept" : fmt::format("it is among the best {}", keep);
    } else if (&decision == newest) {
      decision.kept_because = "the run would resume from it";
    }
  }
  const LinkTargets links(folder);
  for (Decision& decision : plan) {
    if (decision.goes()) decision.kept_because = reason_to_spare(folder, decision.checkpoint, links, reader);
  }
  return plan;
}

void carry_out(const fs::path& folder, std::span<const Decision> plan) {
  std::set<fs::path> homes = {""};
  for (const Decision& decision : plan) {
    for (const fs::path& part : decision.checkpoint.parts) homes.insert(part.parent_path());
  }
  for (const fs::path& home : homes) remove_scratch(folder / home);

  std::vector<fs::path> parts;
  std::vector<fs::path> markers;
  for (const Decision& decision : plan) {
    if (!decision.goes()) continue;
    const Listed& listed = decision.checkpoint;
    for (const fs::path& part : listed.parts) parts.push_back(folder / part);
    if (listed.parts.size() == 1 && !listed.half_removed) continue;
    // Several parts cannot go at once. NeMo knows this marker too, and will not resume from the rest.
    markers.push_back(folder / (listed.parsed.stem + std::string(kMarkerSuffix)));
    if (!listed.half_removed) write_durably(markers.back(), kRemovalNote);
  }
  remove_atomically(parts);
  remove_atomically(markers);
  // Folders that a slash in a key made go once they are empty.
  for (fs::path home : homes) {
    while (!home.empty() && !rank_of_folder(home.string()) && ::rmdir((folder / home).c_str()) == 0) {
      home = home.parent_path();
    }
  }
}

}  // namespace lockstep::checkpoint
