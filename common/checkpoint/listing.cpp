#include "common/checkpoint/listing.h"

#include <fmt/core.h>

#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "common/checkpoint/disk.h"
#include "common/checkpoint/saved.h"
#include "common/checkpoint/trainer_state.h"
#include "common/checkpoint/words.h"
#include "common/error.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

// Everything that has one stem.
struct Group {
  Listed listed;
  bool has_owner = false;
  bool has_link = false;
  bool has_twin = false;  // Two owners, such as x.pt and x.safetensors.
  bool is_folder = false;
  bool is_empty = false;
  bool marked = false;
  bool own = false;  // Lockstep's.
  std::optional<fs::file_time_type> removal_began;
  std::optional<TrainerState> state;
  std::set<std::string> rank_folders;
  size_t rank_files = 0;  // Such as Composer's x-rank0.pt.
};

void disqualify(Listed& listed, std::string reason) {
  if (listed.sound) listed.unranked = std::move(reason);
  listed.sound = false;
}

bool is_set_apart(std::string_view body) {
  const auto is_odd = [](std::string_view word) {
    return is_one_of(
        word, {"tmp", "temp", "partial", "incomplete", "backup", "bak", "copy", "Copy", "old", "keep"});
  };
  return is_odd(leading(body, is_alphanumeric)) || is_odd(trailing(body, is_alphanumeric));
}

class Lister {
 public:
  Lister(fs::path folder, const NameReader& reader) : folder_(std::move(folder)), reader_(reader) {}

  std::vector<Listed> run() {
    scan("", "");
    std::erase_if(groups_, [](const auto& entry) {
      return entry.second.listed.parts.empty() && !entry.second.removal_began;
    });
    std::vector<Group*> order;
    for (auto& entry : groups_) {
      Group& group = entry.second;
      read_contents(group);
      ++owners_[group.is_folder];
      empty_owners_[group.is_folder] += group.is_empty;
      any_state_ |= group.state.has_value();
      order.push_back(&group);
    }
    // Some loops count steps anew in each epoch.
    const bool by_epoch = std::all_of(order.begin(), order.end(), [](const Group* group) {
      return group->listed.parsed.fields.epoch || !group->listed.parsed.fields.step;
    });
    std::sort(order.begin(), order.end(),
              [&](const Group* a, const Group* b) { return age(*a, by_epoch) < age(*b, by_epoch); });
    for (Group* group : order) judge(*group);
    follow_pointers(order);
    std::vector<Listed> all;
    all.reserve(order.size());
    for (Group* group : order) all.push_back(std::move(group->listed));
    return all;
  }

 private:
  using Count = std::optional<int64_t>;
  static std::tuple<Count, Count, Count, fs::file_time_type, int64_t, std::string_view> age(
      const Group& group, bool by_epoch) {
    const ParsedName& parsed = group.listed.parsed;
    const Fields& fields = parsed.fields;
    return {by_epoch ? fields.epoch : fields.step,
            by_epoch ? fields.step : fields.epoch,
            fields.samples,
            group.listed.modified,
            parsed.version,
            group.listed.name};
  }

  // `lead` is the start of a name that a slash in a key has cut, with that slash.
  void scan(const std::string& rank_folder, const std::string& lead) {
    for (const fs::directory_entry& entry : entries_of(folder_ / rank_folder / lead)) {
      const std::string file = entry.path().filename();
      if (file.starts_with('.')) continue;
      const fs::file_type type = type_of(entry);
      if (rank_folder.empty() && lead.empty() && rank_of_folder(file)) {
        ++rank_folders_;
        if (type == fs::file_type::directory) scan(file, "");
      } else if (type == fs::file_type::directory && holds_rest_of_name(entry.path(), lead + file)) {
        scan(rank_folder, lead + file + '/');
      } else {
        add(rank_folder, lead + file, type);
      }
    }
  }

  bool holds_rest_of_name(const fs::path& path, const std::string& name) const {
    if (!is_letter(name.back()) || name.ends_with(".ckpt")) return false;
    std::error_code closed;
    for (fs::directory_iterator next(path, closed); !closed && next != fs::end(next);
         next.increment(closed)) {
      if (reader_.splits_key(name, next->path().filename().string())) return true;
    }
    return false;
  }

  void add(const std::string& rank_folder, const std::string& name, fs::file_type type) {
    ParsedName parsed = reader_.read(name);
    const fs::path part = fs::path(rank_folder) / name;
    const fs::path path = folder_ / part;
    std::error_code closed;
    const bool own = type == fs::file_type::directory && is_own(path);
    if (own) parsed = {.body = name, .stem = name};
    if (parsed.marker) {
      Group& group = groups_[parsed.stem];
      group.marked = true;
      if (part == parsed.stem + std::string(kMarkerSuffix) && read_pointer(path) == kRemovalNote) {
        group.removal_began = fs::last_write_time(path, closed);
      }
      if (group.listed.parts.empty()) group.listed = {name, {}, parsed};
      return;
    }
    if (!own &&
        (!could_be_checkpoint(parsed, type) || (name == kLatestFile && type != fs::file_type::directory)))
      return;
    Group& group = groups_[parsed.stem];
    Listed& listed = group.listed;
    listed.parts.push_back(part);
    group.has_link |= type == fs::file_type::symlink;
    if (parsed.companion && group.has_owner) return;
    if (!parsed.companion) {
      group.has_twin |= group.has_owner && name != listed.name && !parsed.shard;
      if (!rank_folder.empty()) group.rank_folders.insert(rank_folder);
      if (parsed.shard) most_rank_files_ = std::max(most_rank_files_, ++group.rank_files);
      group.is_empty |= fs::is_empty(path, closed);
      listed.modified = group.has_owner ? std::max(listed.modified, fs::last_write_time(path, closed))
                                        : fs::last_write_time(path, closed);
      if (group.has_owner && name >= listed.name) return;
      group.has_owner = true;
    }
    group.own = own;
    group.is_folder = type == fs::file_type::directory;
    listed.name = name;
    listed.parsed = std::move(parsed);
  }

  // A file inside a checkpoint has exact metrics, which a name may lack or round.
  void read_contents(Group& group) const {
    Listed& listed = group.listed;
    Fields& fields = listed.parsed.fields;
    const bool fits = !reader_.pattern || reader_.pattern->parse(listed.parsed.body);
    if (!reader_.pattern && fields.any()) listed.run = series_of(listed.parsed.body, reader_.monitor);
    if (!group.is_folder || !group.rank_folders.empty()) return;
    const fs::path path = folder_ / listed.name;
    try {
      if (group.own) {
        const Saved saved = read_saved(path);
        fields = {.step = saved.step, .epoch = saved.epoch};
        const auto found = saved.metrics.find(is_step_key(reader_.monitor) ? "step" : reader_.monitor);
        if (found != saved.metrics.end() && (fits || reader_.read(listed.name).fields.value))
          fields.value = found->second;
        listed.run = "run " + saved.run;
        if (saved.renamed) disqualify(listed, "it was copied or renamed");
      } else if ((group.state = read_trainer_state(path, reader_.monitor))) {
        if (!fields.value && fits) fields.value = group.state->value;
        if (!fields.epoch) fields.epoch = group.state->epoch;
      }
    } catch (const InputError& error) {
      disqualify(listed, error.what());
    }
  }

  void judge(Group& group) {
    Listed& listed = group.listed;
    const ParsedName& parsed = listed.parsed;
    std::sort(listed.parts.begin(), listed.parts.end());
    listed.resumed_by_step = group.own || group.state ||
                             (group.is_folder && parsed.body.find('=') == std::string::npos &&
                              parsed.body.starts_with("checkpoint-"));
    // A trainer may have used the name again since.
    listed.half_removed = group.removal_began && !group.has_link &&
                          (!group.has_owner || listed.modified <= *group.removal_began);
    if (listed.half_removed) disqualify(listed, "an interrupted prune removed part of it");
    if (group.marked) disqualify(listed, "unfinished: it has a marker");
    if (group.has_link) disqualify(listed, "it is a symbolic link");
    if (!group.has_owner) disqualify(listed, "a companion without its owner");
    if (group.has_twin) disqualify(listed, "several files differ only in their extension");
    if ((!group.rank_folders.empty() && group.rank_folders.size() < rank_folders_) ||
        (group.rank_files > 0 && group.rank_files < most_rank_files_)) {
      disqualify(listed, "unfinished: a rank's shard is missing");
    }
    if (group.is_empty && 2 * empty_owners_[group.is_folder] <= owners_[group.is_folder]) {
      disqualify(listed, "unfinished: it is empty");
    }
    if (any_state_ && !group.state && parsed.body.starts_with("checkpoint-")) {
      disqualify(listed, "unfinished: it has no trainer_state.json");
    }
    // global_step100_universal is made from global_step100.
    const size_t end = parsed.fields.end;
    if (!group.own && (is_set_apart(parsed.body) ||
                       (end > 0 && end < parsed.body.size() && groups_.contains(parsed.body.substr(0, end)) &&
                        parsed.body.find('=', end) == std::string::npos))) {
      disqualify(listed, "its name says that it is a copy or a draft");
    }
    if (group.state && listed.sound) tell_runs_apart(group);
    if (!listed.sound) return;
    if (parsed.last) {
      listed.unranked = "it is the last";
    } else if (!parsed.fields.value) {
      listed.unranked = fmt::format("no single reading of {}{}", reader_.monitor,
                                    reader_.pattern ? " by the template" : "");
    } else if (parsed.fields.sign_in_doubt) {
      listed.unranked = "the - before its value may be a sign; give --template";
    }
  }

  // A resumed run keeps its history, so two first entries for one step come from two runs.
  void tell_runs_apart(Group& group) {
    const TrainerState& state = *group.state;
    const auto known = first_logs_.try_emplace(state.first_step, state.first_log).first;
    if (known->second != state.first_log) group.listed.run += " that first logged " + state.first_log;
  }

  void follow_pointers(const std::vector<Group*>& oldest_first) {
    std::map<std::string, std::string> pointers;  // From a name to the file that has it.
    const auto point = [&](std::string target, const char* file) {
      std::replace(target.begin(), target.end(), '\\', '/');
      for (const fs::path& component : fs::path(target)) pointers.emplace(component, file);
    };
    for (const char* file : {"latest", "latest_universal", "last_checkpoint"})
      point(read_pointer(folder_ / file), file);
    constexpr const char* kIterationFile = "latest_checkpointed_iteration.txt";
    const std::optional<Number> iteration = to_number(read_pointer(folder_ / kIterationFile));
    std::optional<TrainerState> newest;
    for (const Group* group : oldest_first) {
      if (group->state && group->listed.sound) newest = group->state;
    }
    for (const auto& state : {newest, read_trainer_state(folder_, reader_.monitor)}) {
      if (state) point(state->best_checkpoint, "best_model_checkpoint");
    }
    for (Group* group : oldest_first) {
      Listed& listed = group->listed;
      if (iteration && listed.parsed.fields.step == to_count(*iteration)) listed.named_by = kIterationFile;
      for (const fs::path& part : listed.parts) {
        if (const auto found = pointers.find(part.filename()); found != pointers.end())
          listed.named_by = found->second;
      }
      if (const auto found = pointers.find(listed.parsed.stem); found != pointers.end())
        listed.named_by = found->second;
    }
  }

  const fs::path folder_;
  const NameReader& reader_;
  std::unordered_map<std::string, Group> groups_;
  size_t rank_folders_ = 0;
  size_t most_rank_files_ = 0;
  size_t owners_[2] = {};  // Files, and folders.
  size_t empty_owners_[2] = {};
  bool any_state_ = false;
  std::map<int64_t, std::string> first_logs_;
};

}  // namespace

bool could_be_checkpoint(const ParsedName& name, fs::file_type type) {
  if (type == fs::file_type::regular) return name.has_extension;
  return (type == fs::file_type::directory || type == fs::file_type::symlink) &&
         (name.has_extension || name.says_anything() || name.body == "release");
}

std::vector<Listed> list_checkpoints(const fs::path& folder, const NameReader& reader) {
  return Lister(folder, reader).run();
}

}  // namespace lockstep::checkpoint
