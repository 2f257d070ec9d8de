#include "properties/naming.h"

#include <fmt/format.h>
#include <rapidcheck.h>

#include <cmath>
#include <mutex>

#include "common/checkpoint/name.h"
#include "common/random.h"

namespace lockstep::properties {
namespace {

using reference::NamedValues;
using reference::NameField;

// Several are the start or the end of another.
const std::vector<std::string> kUsualKeys = {"val_loss", "loss",         "global_step", "epoch",
                                             "acc",      "val_loss_ema", "acc10",       "consumed_samples",
                                             "f1",       "train_loss"};
const std::vector<std::string> kWildKeys = {"top-1", "mAP@0.5", "e5"};

bool is_counter(const std::string& key) {
  return key == "step" || key == "global_step" || key == "epoch" || key == "consumed_samples";
}

// Both shrink towards their first choice.
int below(int count) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0, count)); }

template <typename T = std::string>
T one_of(const std::vector<T>& choices) {
  return choices[below(static_cast<int>(choices.size()))];
}

double draw_metric() {
  switch (below(8)) {
    case 7:
      return one_of<double>(
          {NAN, HUGE_VAL, -HUGE_VAL, -0.0, 1e300, -1.7e308, 5e-324, 1e15, 999999999999999.9});
    case 6:
      return std::ldexp(below(1 << 30) - (1 << 29), below(120) - 90);
    case 5:
      return below(3) + 1e-9 * below(3);  // Ties, before or after rounding.
    default:
      return below(4000) / 1000.0;
  }
}

NameField draw_field(std::string before, const std::string& key, bool wild) {
  if (wild && below(3) == 0) return {std::move(before), key};
  if (is_counter(key) && below(4) < 3) return {std::move(before), key, 'd', one_of<int>({0, 2, 8})};
  return {std::move(before), key, is_counter(key) ? 'f' : one_of<char>({'f', 'e', 'g'}),
          one_of<int>({4, 2, 1, 0, 17})};
}

std::string draw_text() {
  std::string text;
  for (int pieces = below(4); pieces > 0; --pieces) {
    text += one_of({"-", "_", "5", "e", "e-3", ".", "=", "+", "nan", "-v1", "-last", "loss", "é"});
  }
  return text;
}

History draw_history() {
  History history{.maximise = below(2) == 1, .top_k = one_of<int>({1, 2, 3, 0, -1})};
  std::vector<std::string> keys = kUsualKeys;
  std::vector<std::string> chosen = {"step"};
  for (int more = below(4); more > 0; --more) {
    const auto key = keys.begin() + below(static_cast<int>(keys.size()));
    chosen.insert(chosen.begin() + below(static_cast<int>(chosen.size()) + 1), *key);
    keys.erase(key);
  }
  history.monitor = one_of(chosen);
  const std::string separator = one_of({"-", "_", "--"});
  std::string before = one_of({"", "gpt--", "run3-", "val_loss_sweep-", "qwen2.5-1e-4-"});
  for (const std::string& key : chosen) {
    history.usual.fields.push_back(draw_field(std::exchange(before, separator), key, /*wild=*/false));
  }
  if (below(2) == 1) chosen.push_back(one_of(kWildKeys));
  for (const std::string& key : chosen)
    history.wild.fields.push_back(draw_field(draw_text(), key, /*wild=*/true));
  history.wild.tail = draw_text();

  int64_t step = one_of<int64_t>({0, 995, (int64_t{1} << 53) - 2});
  for (int count = 1 + below(10); count > 0; --count) {
    step += 1 + below(3);
    NamedValues& values = history.saves.emplace_back();
    for (const std::string& key : chosen) {
      values[key] =
          is_counter(key) ? static_cast<long double>(key == "epoch" ? step / 4 : step) : draw_metric();
    }
  }
  return history;
}

checkpoint::Metrics to_metrics(const NamedValues& values) {
  checkpoint::Metrics metrics;
  for (const auto& [key, value] : values) {
    metrics[key] =
        is_counter(key) ? checkpoint::Number(static_cast<int64_t>(value)) : static_cast<double>(value);
  }
  return metrics;
}

bool is_same(checkpoint::Number read, long double written) {
  const auto value = std::visit([](auto number) { return static_cast<long double>(number); }, read);
  return value == written || (std::isnan(value) && std::isnan(written));
}

}  // namespace

std::optional<std::string> falsify(const HistoryProperty& property, uint64_t seed, int count) {
  const rc::Gen<History> histories = rc::gen::exec(draw_history);
  for (int index = 0; index < count; ++index) {
    const auto drawn = histories(rc::Random(RandomStream(seed, "histories").bits(index)), rc::kNominalSize);
    if (!property(drawn.value())) continue;
    const auto fails = [&](const History& history) { return property(history).has_value(); };
    return property(rc::shrinkable::findLocalMin(drawn, fails).first);
  }
  return {};
}

// Lightning prints every digit of a huge value, where lockstep prints an exponent.
std::string History::name(size_t save) const {
  const NamedValues& values = saves[save];
  const bool huge = std::any_of(values.begin(), values.end(), [](const auto& entry) {
    return std::isfinite(entry.second) && std::abs(entry.second) >= 1e15L;
  });
  return huge ? checkpoint::NameTemplate(template_text(usual)).format(to_metrics(values))
              : name_of(usual, values);
}

std::optional<std::string> check_round_trip(const History& history) {
  for (const reference::Naming* naming : {&history.usual, &history.wild}) {
    const checkpoint::NameTemplate pattern(template_text(*naming));
    for (size_t save = 0; save < history.saves.size(); ++save) {
      const std::string name = pattern.format(to_metrics(history.saves[save]));
      if (naming == &history.usual && name != history.name(save)) {
        return fmt::format("{} gives {}, but should give {}", pattern.text(), name, history.name(save));
      }
      const std::optional<checkpoint::Metrics> read = pattern.parse(name);
      for (const auto& [key, written] : as_written(*naming, history.saves[save])) {
        if (read && is_same(read->at(key), written)) continue;
        return fmt::format("{} gives {}, whose {} does not parse back as {}", pattern.text(), name, key,
                           written);
      }
    }
  }
  return {};
}

std::optional<std::string> check_rebuilt_ranking(const History& history, MetricReader read) {
  reference::TopK live(history.maximise, history.top_k);
  for (size_t save = 0; save < history.saves.size(); ++save) live.offer(history.score(save));
  std::vector<std::string> expected;
  for (const size_t save : live.ranking()) expected.push_back(history.name(save));

  std::vector<std::string> names;
  std::vector<checkpoint::Number> values;
  for (const size_t save : std::set(live.ranking().begin(), live.ranking().end())) {
    const std::string name = history.name(save);
    const auto value = read != nullptr ? read(name, history.monitor)
                                       : checkpoint::NameReader{history.monitor}.read_path(name).fields.value;
    if (!value) continue;
    if (!is_same(*value, history.score(save))) {
      return fmt::format("{} is read from {} as {}", history.monitor, name, checkpoint::to_text(*value));
    }
    names.push_back(name);
    values.push_back(*value);
  }
  std::vector<std::string> rebuilt;
  for (const size_t index : best_first(values, history.mode())) rebuilt.push_back(names[index]);
  if (rebuilt == expected) return {};
  return fmt::format("the live ranking by {} is [{}], but a resume rebuilds [{}]", history.monitor,
                     fmt::join(expected, ", "), fmt::join(rebuilt, ", "));
}

std::optional<std::string> check_names(uint64_t seed, const Bug* bug) {
  // RapidCheck keeps the state of `*generator` in globals, and the fuzzer has several threads.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const MetricReader read = bug != nullptr ? bug->plant->read_metric : nullptr;
  const auto both = [&](const History& history) {
    const std::optional<std::string> problem = check_round_trip(history);
    return problem ? problem : check_rebuilt_ranking(history, read);
  };
  return falsify(both, seed, /*count=*/16);
}

}  // namespace lockstep::properties
