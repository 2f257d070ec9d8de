#include "common/checkpoint/name.h"

#include <charconv>
#include <vector>

#include "common/checkpoint/words.h"

namespace lockstep::checkpoint {
namespace {

constexpr size_t kNone = std::string_view::npos;

std::optional<int64_t> count_in(std::string_view digits) {
  const std::optional<Number> number = leading(digits, is_digit) == digits ? to_number(digits) : std::nullopt;
  return number ? to_count(*number) : std::nullopt;
}

// Removes `label` and the digits after it from the end of `text`.
std::optional<int64_t> consume_numbered(std::string_view& text, std::string_view label) {
  const std::string_view digits = trailing(text, is_digit);
  std::string_view rest = text.substr(0, text.size() - digits.size());
  if (!consume_end(rest, label)) return {};
  const std::optional<int64_t> number = count_in(digits);
  if (number) text = rest;
  return number;
}

bool consume_extensions(std::string_view& name) {
  const size_t size = name.size();
  for (size_t dot = 0; (dot = name.rfind('.')) != kNone; name = name.substr(0, dot)) {
    if (!is_one_of(name.substr(dot + 1), {"ckpt", "pt", "pth", "tar", "bin", "safetensors", "nemo", "h5",
                                          "hdf5", "keras", "weights", "pkl", "pdparams"})) {
      break;
    }
  }
  return name.size() < size;
}

// Removes `word` if it is the last word, whole: "backend" does not end in "end".
bool consume_word(std::string_view& text, std::string_view word) {
  if (trailing(text, is_alphanumeric) != word) return false;
  text.remove_suffix(std::min(word.size() + 1, text.size()));
  return true;
}

// Whether `word` only tells the forms of one checkpoint apart.
bool is_form(std::string_view word) {
  return is_filler(word) ||
         is_one_of(word, {"ema", "EMA", "fp16", "bf16", "fp32", "tar", "gz", "zip", "bak"}) ||
         (consume(word, "v") && count_in(word));
}

// "last-", "last_model" and "last_v1", but not "last_layer".
bool ends_as_last(std::string_view text) {
  while (!text.empty()) {
    const std::string_view word = trailing(text, is_alphanumeric);
    if (is_one_of(word, {"last", "Last", "LAST", "latest"})) return true;
    if (!word.empty() && !is_form(word)) break;
    text.remove_suffix(std::max<size_t>(word.size(), 1));
  }
  return false;
}

// transformers' checkpoint-500, whole, and TensorFlow's model.ckpt-500.index.
std::optional<int64_t> unlabelled_step(std::string_view body, bool has_extension) {
  if (const size_t mark = body.find(".ckpt-"); mark != kNone) {
    const std::string_view rest = body.substr(mark + 6);
    return count_in(rest.substr(0, rest.find('.')));
  }
  // With an extension, the number is as often an epoch.
  return !has_extension && (consume(body, "checkpoint-") || consume(body, "checkpoint_")) ? count_in(body)
                                                                                          : std::nullopt;
}

Fields fields_from(const Metrics& values, std::string_view monitor, Fields guessed) {
  for (const auto& [key, value] : values) {
    if (key == "epoch") guessed.epoch = to_count(value);
    if (key == "step" || (is_step_key(key) && !values.contains("step"))) guessed.step = to_count(value);
    if (key == monitor) {
      guessed.value = value;
      guessed.sign_in_doubt = false;
    }
  }
  return guessed;
}

std::string decode(std::string_view path) {
  if (path.find("://") != kNone) path = path.substr(0, path.find('?'));
  std::string plain;
  plain.reserve(path.size());
  for (size_t i = 0; i < path.size(); ++i) {
    const std::string_view code = path.substr(i + 1, path[i] == '%' ? 2 : 0);
    unsigned char byte = path[i];
    // Only these, since "93%acc" holds no escape.
    if (!code.empty() && is_one_of(code, {"3D", "3d", "2F", "2f", "2B", "2b", "3A", "3a", "20"})) {
      std::from_chars(code.begin(), code.end(), byte, 16);
      i += 2;
    }
    plain += byte == '\\' ? '/' : static_cast<char>(byte);
  }
  return plain;
}

// A folder above a silent name is the checkpoint only if nothing else is likely: "runs_50epochs/best.pt" is
// not.
bool is_surely_checkpoint(const ParsedName& folder) {
  const Fields& fields = folder.fields;
  if (!fields.any())
    return folder.last && (folder.has_extension || folder.body.empty() || is_filler(folder.body));
  if (folder.has_extension || folder.last) return true;
  if (folder.body.find('=') != kNone)
    return fields.value || fields.begin == 0 || (fields.step && fields.epoch);
  const size_t first_word = leading(folder.body, is_alphanumeric).size();
  if (!fields.step)
    return fields.end == folder.body.size() &&
           (fields.begin == 0 || is_filler(folder.body.substr(0, first_word)));
  return fields.begin == 0 || (fields.end == folder.body.size() && is_digit(folder.body.back()));
}

}  // namespace

std::optional<int64_t> rank_of_folder(std::string_view name) {
  std::optional<int64_t> first;
  do {
    if (!consume(name, "mp_rank_") && !consume(name, "tp_rank_") && !consume(name, "pp_rank_") &&
        !consume(name, "fsdp_shard_") && !first) {
      return {};
    }
    const std::string_view digits = leading(name, is_digit);
    if (digits.empty()) return {};
    if (!first) first = count_in(digits);
    name.remove_prefix(digits.size());
  } while (consume(name, "_"));
  return name.empty() ? first : std::nullopt;
}

ParsedName NameReader::read(std::string_view name) const {
  ParsedName parsed;
  std::string_view body = name;
  parsed.has_extension = consume_extensions(body);
  parsed.marker = consume_end(body, kMarkerSuffix);
  parsed.companion = consume_end(body, "-EMA") || consume_end(body, "-ema");
  if (body.find("-ba") != kNone || body.starts_with("latest-"))
    parsed.shard = consume_numbered(body, "-rank");
  parsed.stem = body;
  parsed.version = consume_numbered(body, "-v").value_or(0);
  parsed.last = consume_word(body, "last") || consume_word(body, "latest");
  parsed.end = consume_word(body, "end");
  parsed.body = body;

  Fields& fields = parsed.fields = read_fields(body, monitor);
  parsed.last |= ends_as_last(body.substr(0, fields.begin)) || ends_as_last(body);
  if (!fields.step && (fields.step = unlabelled_step(body, parsed.has_extension))) {
    if (is_step_key(monitor)) fields.value = *fields.step;
    fields.begin = 0;
    fields.end = body.size();
  }
  if (pattern) {
    // The template may itself end like a suffix.
    std::optional<Metrics> values = pattern->parse(body);
    for (const std::string_view longer : {std::string_view(parsed.stem), name}) {
      if (!values && longer != body) values = pattern->parse(longer);
    }
    if (values) fields = fields_from(*values, monitor, fields);
    if (!values) fields.value.reset();
  }
  return parsed;
}

bool NameReader::splits_key(std::string_view folder, std::string_view child) const {
  // The monitor or the template has this very slash.
  for (const std::string_view known :
       {std::string_view(monitor), pattern ? pattern->text() : std::string_view()}) {
    for (size_t slash = 0; (slash = known.find('/', slash)) != kNone; ++slash) {
      const std::string_view left = trailing(known.substr(0, slash), is_alphanumeric);
      const std::string_view right = leading(known.substr(slash + 1), is_letter);
      if (!left.empty() && trailing(folder, is_alphanumeric) == left && leading(child, is_letter) == right)
        return true;
    }
  }
  const std::string_view key = child.substr(0, child.find('='));
  const std::string_view dangling = trailing(folder, is_letter);
  if (key == "global_step" && key != child && folder.ends_with("-trainer")) return true;  // As W&B logs it.
  if (key == child || key.find('-') != kNone || dangling.empty() || key == "epoch" || is_step_key(key))
    return false;
  if (is_split(dangling) && !is_split(leading(key, is_letter))) {
    return at(folder, folder.size() - dangling.size() - 1) == '-' || folder.find('=') != kNone;
  }
  if (folder.find('=') == kNone || key == monitor) return false;
  const ParsedName above = read(folder);
  return (above.fields.step || above.fields.epoch) && above.body == folder &&
         above.fields.end < folder.size();
}

ParsedName NameReader::read_path(std::string_view path) const {
  const std::string plain = decode(path);
  std::vector<std::string_view> names;  // Innermost first.
  std::optional<int64_t> shard;
  for (std::string_view rest = plain; !rest.empty();) {
    const std::string_view component = trailing(rest, [](char c) { return c != '/'; });
    rest.remove_suffix(std::min(component.size() + 1, rest.size()));
    if (component.empty() || component == ".") continue;
    if (const std::optional<int64_t> rank = rank_of_folder(component)) {
      shard = rank;
    } else if (!names.empty() && component.end() + 1 == names.back().begin() &&
               splits_key(component, names.back())) {
      names.back() = {component.begin(), names.back().end()};
    } else {
      names.push_back(component);
    }
  }
  ParsedName parsed = read(names.empty() ? "" : names[0]);
  for (size_t i = 1; i < names.size(); ++i) {
    if (names[i] == "checkpoints") {  // Above it are the names of runs.
      if (parsed.says_anything() || !count_in(names[i - 1])) break;
      parsed = read("checkpoint-" + std::string(names[i - 1]));
      break;
    }
    if (i == 1 && names[0].ends_with("_states.pt") && count_in(names[1])) {  // DeepSpeed's tag is a number.
      parsed = read("checkpoint-" + std::string(names[1]));
      continue;
    }
    const bool is_pointer = i == 1 && names[0] == "latest";
    if (parsed.says_anything() && !is_pointer && !names[i].ends_with(".ckpt")) continue;
    ParsedName above = read(names[i]);
    if (!is_surely_checkpoint(above)) continue;
    if (!above.fields.step)
      above.fields.step = parsed.fields.step;  // DeepSpeed's tag inside Lightning's folder.
    parsed = std::move(above);
  }
  if (shard) parsed.shard = shard;
  return parsed;
}

}  // namespace lockstep::checkpoint
