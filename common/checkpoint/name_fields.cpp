#include "common/checkpoint/name_fields.h"

#include <array>

#include "common/checkpoint/words.h"

namespace lockstep::checkpoint {
namespace {

constexpr size_t kNone = std::string_view::npos;
// In order of trust.
constexpr std::array<std::string_view, 12> kStepKeys = {
    "step",  "global_step", "globalstep", "iter", "iteration", "steps",
    "iters", "iterations",  "itr",        "it",   "gs",        "ba"};
constexpr std::array<std::string_view, 3> kEpochKeys = {"epoch", "epochs", "ep"};
constexpr std::array<std::string_view, 1> kSampleKeys = {"consumed_samples"};

// In front of a metric's key, these make it another metric.
bool is_qualifier(std::string_view word) {
  return is_split(word) || word.starts_with("top") ||
         (word.size() == 2 && is_letter(word[0]) && is_digit(word[1])) ||
         is_one_of(word, {"ema", "avg", "mean", "std", "min", "max", "total", "reduced", "smooth", "smoothed",
                          "aux"});
}

// In front of "step" or "epoch", these make it a setting or a longer key.
bool is_setting(std::string_view word) {
  return is_one_of(
      word, {"global", "max", "num", "warmup", "total", "per", "every", "time", "accum", "loss", "acc"});
}

bool is_never_negative(std::string_view key) {
  return is_one_of(trailing(key, is_alphanumeric),
                   {"acc", "accuracy", "auc", "cer", "dice", "err", "error", "f1", "fid", "iou", "mae", "map",
                    "miou", "mse", "ppl", "rmse", "wer"});
}

// Letter case and the choice among "_", "-" and "/" do not tell keys apart, unless a name has both spellings.
std::string fold(std::string_view text) {
  std::string folded(text);
  for (char& c : folded) c = is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c == '-' || c == '/' ? '_' : c;
  return folded;
}

// As number_length, but "inference" and "nano" hold no number.
size_t value_length(std::string_view text) {
  const size_t length = number_length(text);
  return length > 0 && is_letter(text[length - 1]) && is_letter(at(text, length)) &&
                 at(text, length + leading(text.substr(length), is_letter).size()) != '='
             ? 0
             : length;
}

struct Reading {
  std::optional<Number> value;  // Empty if the key is there, but its value has two readings.
  size_t begin = kNone;
  size_t end = 0;
  char separator = 0;  // Between key and value; 0 if they touch.
  int doubt = 0;       // A reading with less hides one with more.

  bool found() const { return begin != kNone; }
};

enum class Kind { kCounter, kMetric };

class Scanner {
 public:
  Scanner(std::string_view body, std::string_view monitor) : body_(body), folded_(fold(body)) {
    step = counter(kStepKeys);
    epoch = counter(kEpochKeys);
    samples = counter(kSampleKeys);
    if (!step.found() && !epoch.found()) read_initials();
    first_field_ = std::min({step.begin, epoch.begin, body_.find('=')});
    value = monitored(monitor);
  }

  Reading step, epoch, samples, value;

 private:
  Reading monitored(std::string_view monitor) const {
    const bool steps = is_step_key(monitor);
    const bool counts = steps || monitor == "epoch";
    Reading reading = find(monitor, counts ? Kind::kCounter : Kind::kMetric);
    if (reading.found()) return reading;
    // "iter_100" has a step. But "global_step=100" has a key, and keys are compared whole.
    if (const Reading& counter = steps ? step : epoch; counts)
      return counter.separator == '=' ? Reading() : counter;
    std::string joined = fold(monitor);
    return std::erase(joined, '_') > 0 ? find(joined, Kind::kMetric) : reading;
  }

  Reading counter(std::span<const std::string_view> keys) const {
    Reading best;
    for (const std::string_view key : keys) {
      const Reading reading = find(key, Kind::kCounter);
      if (reading.found() && (!best.found() || reading.doubt < best.doubt)) best = reading;
      if (best.found() && best.doubt == 0) break;
    }
    return best;
  }

  // "e8_s200", and "e15" at the end. Elsewhere a lone letter is too likely part of a model's name or a hash.
  void read_initials() {
    const Reading e = find("e", Kind::kCounter);
    if (!e.value || e.separator == '-' || is_digit(at(body_, e.begin - 1))) return;
    const Reading s = find("s", Kind::kCounter);
    const bool paired = s.value && s.begin == e.end + 1;
    if (paired) step = s;
    if (paired || e.end == body_.size() || e.separator == '=') epoch = e;
  }

  Reading find(std::string_view key, Kind kind) const {
    const std::string folded = kind == Kind::kMetric ? fold(key) : std::string(key);
    Reading best;
    if (folded.empty()) return best;
    for (size_t begin = 0; (begin = folded_.find(folded, begin)) != kNone; ++begin) {
      Reading reading = after_key(begin, begin + key.size(), kind);
      if (!reading.found() && kind == Kind::kCounter) reading = before_key(begin, begin + key.size());
      if (!reading.found()) continue;
      const std::optional<int> doubt = doubt_from_left(reading, folded, kind);
      if (!doubt) continue;
      reading.doubt += *doubt + (body_.substr(begin, key.size()) != key);
      if (!best.found() || reading.doubt < best.doubt) {
        best = reading;
      } else if (reading.doubt == best.doubt && reading.value != best.value) {
        best.value.reset();
      }
    }
    return best;
  }

  // key=1, key1, key_1, key-1, key:1, key.1, key(1) and key[1].
  Reading after_key(size_t begin, size_t key_end, Kind kind) const {
    std::string_view rest = body_.substr(key_end);
    const char separator = std::string_view("=_-: .([").find(at(rest, 0)) != kNone ? rest[0] : '\0';
    if (separator != 0) rest.remove_prefix(1);
    while (consume(rest, " ") || consume(rest, "tensor(")) {
    }
    const std::string_view number = rest.substr(0, value_length(rest));
    if (number.empty()) return {};
    rest.remove_prefix(number.size());
    const bool keyed = separator == '=';
    Reading reading{to_number(number), begin, body_.size() - rest.size(), separator, keyed ? 0 : 8};
    const bool whole = reading.value && std::holds_alternative<int64_t>(*reading.value);
    // Digits inside a longer key, as in acc10=0.9.
    if (!keyed && at(rest, 0) == '=') return {};
    // "loss.25" may have lost its zero.
    if (separator == '.' && kind == Kind::kMetric && whole) return {};
    if (kind == Kind::kCounter) {
      if (!reading.value || !to_count(*reading.value)) return {};
      if (const std::string_view unit = leading(rest, is_letter); unit == "k" || unit == "K") {
        const int64_t thousands = *to_count(*reading.value);
        reading.value = thousands < int64_t{1} << 50 ? std::optional<Number>(thousands * 1000) : std::nullopt;
        ++reading.end;
      } else if (unit == "M" || unit == "B") {
        reading.value.reset();
      }
      return reading;
    }
    // Among keys with "=", "loss2" is part of a key or of the run's name.
    if (!keyed && whole && rest.find('=') != kNone) return {};
    // 0_25, 0p25, 0,25 and 0.2.5.
    const std::string_view points = !whole ? "." : keyed && number != "0" ? "_p," : "_p,-";
    if (points.find(at(rest, 0)) != kNone && is_digit(at(rest, 1))) {
      reading.value.reset();
    }
    if (!keyed && may_put_values_first(begin)) reading.value.reset();
    return reading;
  }

  // "0.25_loss_0.9_acc": a fraction stands before the key, and the last key has nothing after it.
  bool may_put_values_first(size_t key_begin) const {
    const std::string_view before = body_.substr(0, std::max<size_t>(key_begin, 1) - 1);
    const std::string_view decimals = trailing(before, is_digit);
    return !decimals.empty() && at(before, before.size() - decimals.size() - 1) == '.' &&
           (folded_.ends_with("loss") || is_never_negative(folded_));
  }

  // 400000steps and 50_epochs.
  Reading before_key(size_t begin, size_t end) const {
    if (end - begin < 4 && folded_.compare(begin, 2, "ep") != 0) return {};
    if (is_alphanumeric(at(body_, end))) return {};
    std::string_view before = body_.substr(0, begin);
    if (folded_[end - 1] == 's') consume_end(before, "_");
    const std::string_view digits = trailing(before, is_digit);
    const size_t start = before.size() - digits.size();
    if (digits.empty() || is_letter(at(body_, start - 1)) || at(body_, start - 1) == '.' ||
        at(body_, start - 1) == '=') {
      return {};
    }
    return {to_number(digits), start, end, '<', 16};
  }

  // Whether a value that follows "=" ends here.
  bool ends_keyed_value(size_t end) const {
    const size_t equals = body_.rfind('=', end);
    return equals != kNone && equals + 1 < end && equals + 1 + value_length(body_.substr(equals + 1)) == end;
  }

  // Empty if the key is only the end of a longer one. Moves the reading's start over a doubled key.
  std::optional<int> doubt_from_left(Reading& reading, std::string_view key, Kind kind) const {
    if (reading.separator == '<') return 0;
    const bool keyed = reading.separator == '=';
    if (keyed) reading.begin -= echo_length(reading.begin, key);
    const size_t begin = reading.begin;
    const char joint = at(body_, begin - 1);
    if (begin == 0 || ends_keyed_value(begin)) return 0;
    const bool new_word = is_upper(body_[begin]) && !is_upper(joint);
    const size_t word_end = is_alphanumeric(joint) ? begin : begin - 1;
    const std::string_view word = trailing(std::string_view(folded_).substr(0, word_end), is_alphanumeric);
    if (is_letter(joint) && !new_word) {
      // A template such as "unet{epoch}" or "best{val_loss}" has no separator.
      const bool glued = key == "epoch" ? !is_setting(word) && reading.value &&
                                              std::holds_alternative<int64_t>(*reading.value)
                                        : keyed && key.size() > 3 && is_filler(word);
      return glued ? std::optional(4) : std::nullopt;
    }
    if (word.empty() || ends_keyed_value(word_end)) return 0;
    const bool self_contained = is_split(leading(key, is_letter));
    if (!is_alphanumeric(joint) && joint != '_' && joint != '/' && joint != '.') {
      if (kind == Kind::kCounter || self_contained || !is_split(word)) return 0;
      return keyed ? std::optional(4) : std::nullopt;  // val-loss
    }
    if (kind == Kind::kCounter) {
      const bool whole = std::holds_alternative<int64_t>(reading.value.value_or(0.0));
      return is_setting(word) || (keyed && !whole && key != "global_step") ? std::nullopt : std::optional(2);
    }
    const size_t word_begin = word_end - word.size();
    const bool is_value = word_end == step.end || word_end == epoch.end || (!keyed && is_digit(word[0]));
    if (is_value) return 0;
    if (is_qualifier(word)) return std::nullopt;
    if (at(body_, word_begin - 1) == '=' && self_contained) return 2;  // opt=adam_val_loss=1
    // In front of the first field stands the run's name. Later, a word is part of the key.
    const bool in_run_name = first_field_ >= begin;
    const bool separate = keyed ? in_run_name && (self_contained || is_filler(word) || is_digit(word[0]))
                                : in_run_name || self_contained || is_filler(word);
    return separate ? std::optional(2) : std::nullopt;
  }

  // A template that spells a key out gets it twice from Lightning: "epoch=epoch=1", "lossval_loss=1",
  // "loss_val_loss=1".
  size_t echo_length(size_t begin, std::string_view key) const {
    std::string_view before = std::string_view(folded_).substr(0, begin);
    const std::string_view glued = trailing(before, is_letter);
    if (!before.ends_with(key) && !glued.empty()) {
      return key.starts_with(glued) || (glued.size() > 2 && key.ends_with(glued)) ? glued.size() : 0;
    }
    if (!consume_end(before, "=")) consume_end(before, "_");
    if (const std::string_view word = trailing(before, is_letter);
        at(body_, begin - 1) == '_' && word != key && !before.ends_with(key) &&
        (word == leading(key, is_letter) || word == trailing(key, is_alphanumeric))) {
      return word.size() + 1;
    }
    if (!consume_end(before, key)) return 0;
    return at(body_, before.size() - 1) == '_' && at(body_, begin - 1) == '-' ? 0 : begin - before.size();
  }

  std::string_view body_;
  std::string folded_;
  size_t first_field_ = kNone;
};

std::optional<int64_t> count_of(const Reading& reading) {
  return reading.value ? to_count(*reading.value) : std::nullopt;
}

// Whether `key`'s value tells runs apart. A rate may also follow a schedule, and then stands among the
// fields.
bool identifies_run(std::string_view key, bool before_fields) {
  return is_one_of(key, {"seed", "fold", "run", "trial", "version", "exp", "split", "id", "job", "stage"}) ||
         (before_fields && is_one_of(key, {"lr", "bs", "wd", "size", "dropout", "dim", "layers"}));
}

}  // namespace

bool is_split(std::string_view word) {
  return is_one_of(word, {"val", "valid", "validation", "train", "training", "test", "eval", "dev"});
}

bool is_filler(std::string_view word) {
  return is_one_of(word, {"best", "model", "checkpoint", "ckpt", "chk", "weights", "net"});
}

bool is_step_key(std::string_view key) {
  return std::find(kStepKeys.begin(), kStepKeys.end(), key) != kStepKeys.end();
}

Fields read_fields(std::string_view body, std::string_view monitor) {
  const Scanner found(body, monitor);
  Fields fields{found.value.value, count_of(found.step), count_of(found.epoch), count_of(found.samples)};
  fields.begin = body.size();
  for (const Reading* reading : {&found.value, &found.step, &found.epoch, &found.samples}) {
    fields.begin = std::min(fields.begin, reading->begin);
    fields.end = std::max(fields.end, reading->end);
  }
  // The counters show what the name puts between a key and its value.
  const auto counters_use = [&](char separator) {
    return (found.step.found() && found.step.separator == separator) ||
           (found.epoch.found() && found.epoch.separator == separator);
  };
  if (fields.value && found.value.separator == '-' && !counters_use('-') &&
      !is_never_negative(fold(monitor)) &&
      body.substr(found.value.begin, found.value.end - found.value.begin).find("--") == kNone) {
    fields.sign_in_doubt = !counters_use('\0');
    if (!fields.sign_in_doubt) fields.value.reset();
  }
  return fields;
}

std::string series_of(std::string_view body, std::string_view monitor) {
  const Scanner found(body, monitor);
  std::string text(body);
  size_t first = body.size();
  for (const Reading* reading : {&found.value, &found.step, &found.epoch, &found.samples}) {
    if (!reading->found()) continue;
    text.replace(reading->begin, reading->end - reading->begin, reading->end - reading->begin, '-');
    first = std::min(first, reading->begin);
  }
  // With no key anywhere, a number at the end is the step, as in checkpoint-500.
  if (first == body.size()) first -= trailing(body, is_digit).size();
  std::string series;
  size_t key_begin = 0;  // In `series`.
  for (size_t i = 0; i < text.size();) {
    const char before = at(text, i - 1);
    const bool signed_value = before == '=' || (is_letter(before) && i >= first);
    const size_t length = is_digit(text[i]) || signed_value || !is_letter(before)
                              ? value_length(std::string_view(text).substr(i))
                              : 0;
    if (length == 0 || (!signed_value && !is_alphanumeric(text[i]))) {
      if (is_alphanumeric(text[i]) || static_cast<unsigned char>(text[i]) > 127) {
        series += text[i];
      } else if (!series.empty() && series.back() != '-') {
        series += '-';
      }
      if (text[i++] == '-') key_begin = series.size();
      continue;
    }
    const std::string_view number = std::string_view(text).substr(i, length);
    std::string_view left = series;
    consume_end(left, "-");
    const bool in_word =
        is_digit(number[0]) && leading(number, is_digit) == number &&
        (is_letter(before) || is_letter(at(text, i + length)) || at(text, i + length) == '=');
    if (identifies_run(fold(trailing(left, is_letter)), i < first) ||
        (before != '=' && (in_word || i < first))) {
      series += number;
    } else if (before == '=') {
      if (i >= first) series.resize(key_begin);
      key_begin = series.size();
    }
    i += length;
  }
  if (series.ends_with('-')) series.pop_back();
  return series;
}

}  // namespace lockstep::checkpoint
