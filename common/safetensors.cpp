#include "common/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "common/error.h"
#include "common/field.h"
#include "common/file.h"
#include "common/integer_format.h"
#include "common/json.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are mapped as the files store them");

constexpr int64_t kLengthBytes = 8;
// Below this a copy is cheaper than a mapping, and a process may have only so many mappings.
constexpr int64_t kMapFromBytes = int64_t{1} << 17;

struct StoredType {
  std::string_view name;
  DType dtype;
  int size_bytes;
  bool widened = false;
};

constexpr std::array<StoredType, 13> kStoredTypes = {{{"F64", DType::kF64, 8},
                                                      {"F32", DType::kF32, 4},
                                                      {"BF16", DType::kBF16, 2},
                                                      {"F16", DType::kF16, 2},
                                                      {"I64", DType::kI64, 8},
                                                      {"I32", DType::kI32, 4},
                                                      {"I16", DType::kI64, 2, true},
                                                      {"I8", DType::kI64, 1, true},
                                                      {"U64", DType::kI64, 8, true},
                                                      {"U32", DType::kI64, 4, true},
                                                      {"U16", DType::kI64, 2, true},
                                                      {"U8", DType::kI64, 1, true},
                                                      {"BOOL", DType::kI64, 1, true}}};

const StoredType* stored_type_named(std::string_view name) {
  for (const StoredType& type : kStoredTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

std::string_view stored_name_of(DType dtype) {
  return std::find_if(kStoredTypes.begin(), kStoredTypes.end(),
                      [&](const StoredType& type) { return type.dtype == dtype; })
      ->name;
}

std::string read_header_text(const InputFile& file) {
  const std::string start = file.read(0, kLengthBytes + 1);
  if (start.starts_with("version ")) file.refuse("a Git LFS pointer, not the tensors; run `git lfs pull`");
  const int64_t length = IntegerFormat{kLengthBytes, false}.decode(start.data());
  if (start.back() != '{') file.refuse("not a safetensors file");
  if (length < 0 || length > kMaxJsonBytes) {
    file.refuse(fmt::format("its header claims {} bytes, and the limit is {} MiB",
                            static_cast<uint64_t>(length), kMaxJsonBytes >> 20));
  }
  return file.read(kLengthBytes, length);
}

SafetensorsFile::Entry parse_entry(const Field& field, int64_t data_offset_bytes) {
  constexpr int64_t kMaxOffset = int64_t{1} << 60;
  const std::vector<Field> offsets = field["data_offsets"].items();
  if (offsets.size() != 2) field["data_offsets"].expected("a begin and an end");
  const int64_t begin = offsets[0].integer(0, kMaxOffset);
  SafetensorsFile::Entry entry = {.stored_type = field["dtype"].text(),
                                  .shape = field["shape"].shape(),
                                  .offset_bytes = data_offset_bytes + begin,
                                  .size_bytes = offsets[1].integer(begin, kMaxOffset) - begin};
  if (const StoredType* type = stored_type_named(entry.stored_type)) {
    entry.dtype = type->dtype;
    const int64_t needed = element_count(entry.shape) * type->size_bytes;
    if (needed != entry.size_bytes) {
      field.refuse(fmt::format("has {} bytes, but {} of shape {} takes {}", entry.size_bytes, type->name,
                               to_string(entry.shape), needed));
    }
  }
  return entry;
}

}  // namespace

SafetensorsFile::SafetensorsFile(std::filesystem::path path) : path_(std::move(path)) {
  const InputFile file(path_);
  const std::string text = read_header_text(file);
  const std::string origin = path_.string() + " (header)";
  const Json::Value header = parse_json(text, origin);
  const Field root(header, origin);
  int64_t end_bytes = kLengthBytes + std::ssize(text);
  std::vector<std::pair<int64_t, int64_t>> spans;
  for (const std::string& key : root.keys()) {
    if (key == "__metadata__") continue;
    const Entry& added = entries_[key] = parse_entry(root[key], end_bytes);
    if (added.size_bytes > 0) spans.emplace_back(added.offset_bytes, added.size_bytes);
  }
  // The format requires the tensors to tile the rest of the file.
  std::sort(spans.begin(), spans.end());
  for (const auto& [offset_bytes, size_bytes] : spans) {
    if (offset_bytes != end_bytes)
      file.refuse(fmt::format("its tensors overlap or leave a gap at byte {}", end_bytes));
    end_bytes += size_bytes;
  }
  file.require_size(end_bytes);
}

void SafetensorsFile::refuse(const std::string& key, std::string_view problem) const {
  throw InputError(fmt::format("{}: tensor {} {}", path_.string(), key, problem));
}

const SafetensorsFile::Entry& SafetensorsFile::entry(const std::string& key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) refuse(key, "is missing");
  return found->second;
}

void SafetensorsFile::require_floats(const std::string& key, const Shape& shape,
                                     std::string_view shape_source) const {
  const Entry& found = entry(key);
  if (!found.dtype || !is_float(*found.dtype)) {
    refuse(key, fmt::format("has type {}, but must be F64, F32, BF16 or F16", found.stored_type));
  }
  if (found.shape != shape) {
    refuse(key, fmt::format("has shape {}, but {} says {}", to_string(found.shape), shape_source,
                            to_string(shape)));
  }
}

Tensor SafetensorsFile::read(const std::string& key) const { return read_part(key, 0, entry(key).shape); }

Tensor SafetensorsFile::read(const std::string& key, int64_t begin, int64_t end) const {
  LOCKSTEP_CHECK(0 <= begin && begin <= end && end <= element_count(entry(key).shape));
  return read_part(key, begin, {end - begin});
}

Tensor SafetensorsFile::read_part(const std::string& key, int64_t begin, Shape shape) const {
  const Entry& found = entry(key);
  const StoredType* type = stored_type_named(found.stored_type);
  if (type == nullptr) refuse(key, fmt::format("has type {}, which lockstep cannot read", found.stored_type));
  const int64_t count = element_count(shape);
  if (count == 0) return {type->dtype, std::move(shape)};
  const int64_t offset_bytes = found.offset_bytes + begin * type->size_bytes;
  const int64_t count_bytes = count * type->size_bytes;
  const InputFile file(path_);
  if (type->widened) {
    const std::string bytes = file.read(offset_bytes, count_bytes);
    const IntegerFormat format = {type->size_bytes, type->name.starts_with('I')};
    std::vector<int64_t> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = format.decode(&bytes[i * type->size_bytes]);
    return Tensor::from(values, std::move(shape));
  }
  if (count_bytes >= kMapFromBytes && offset_bytes % type->size_bytes == 0) {
    return {type->dtype, std::move(shape), file.map(offset_bytes, count_bytes)};
  }
  Tensor tensor(type->dtype, std::move(shape));
  file.read(offset_bytes, count_bytes, tensor.mutable_data());
  return tensor;
}

SafetensorsLayout lay_out_safetensors(const std::unordered_map<std::string, Tensor>& tensors,
                                      std::string_view format) {
  // The widest types come first, so that every tensor is aligned.
  std::vector<std::pair<int64_t, std::string>> order;
  order.reserve(tensors.size());
  for (const auto& [key, tensor] : tensors) order.emplace_back(-size_bytes(tensor.dtype()), key);
  std::sort(order.begin(), order.end());

  Json::Value header = Json::objectValue;
  if (!format.empty()) header["__metadata__"]["format"] = std::string(format);
  SafetensorsLayout layout;
  int64_t offset_bytes = 0;
  for (const auto& place : order) {
    const Tensor& tensor = tensors.at(place.second);
    Json::Value& entry = header[place.second];
    entry["dtype"] = std::string(stored_name_of(tensor.dtype()));
    entry["shape"] = to_json_list(tensor.shape());
    entry["data_offsets"] = to_json_list(Shape{offset_bytes, offset_bytes + tensor.size_bytes()});
    offset_bytes += tensor.size_bytes();
    layout.keys.push_back(place.second);
  }
  std::string text = to_json_text(header, /*indented=*/false);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  layout.header = std::string(length.data(), length.size()) + text;
  return layout;
}

void write_safetensors(const std::filesystem::path& file,
                       const std::unordered_map<std::string, Tensor>& tensors, std::string_view format) {
  const SafetensorsLayout layout = lay_out_safetensors(tensors, format);
  std::vector<std::string_view> pieces = {layout.header};
  for (const std::string& key : layout.keys) {
    const Tensor& tensor = tensors.at(key);
    pieces.emplace_back(reinterpret_cast<const char*>(tensor.data()), tensor.size_bytes());
  }
  write_file(file, pieces);
}

}  // namespace lockstep
