// The safetensors format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/tensor.h"

namespace lockstep {

// A file's checked table of contents. It holds no file descriptor and no tensor data, so any number can be
// open at once. Safe to read from several threads. Failures are InputErrors that name the file.
class SafetensorsFile {
 public:
  struct Entry {
    std::string stored_type;  // As the format spells it: "BF16".
    // What `read` gives: booleans and narrow integers become int64. Empty for a type that it refuses.
    std::optional<DType> dtype;
    Shape shape;
    int64_t offset_bytes = 0;  // From the start of the file.
    int64_t size_bytes = 0;
  };

  explicit SafetensorsFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  const std::unordered_map<std::string, Entry>& entries() const { return entries_; }
  bool has(const std::string& key) const { return entries_.contains(key); }

  // A large tensor is a mapping of the file, which lasts as long as the result.
  Tensor read(const std::string& key) const;
  // Elements [begin, end) of the flattened tensor.
  Tensor read(const std::string& key, int64_t begin, int64_t end) const;

  // Refuses unless the tensor is there, in a float type that `read` takes, and has this shape.
  // `shape_source` says who asks for the shape.
  void require_floats(const std::string& key, const Shape& shape, std::string_view shape_source) const;
  // Throws "<path>: tensor <key> <problem>".
  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const;

 private:
  const Entry& entry(const std::string& key) const;
  Tensor read_part(const std::string& key, int64_t begin, Shape shape) const;

  std::filesystem::path path_;
  std::unordered_map<std::string, Entry> entries_;
};

// What precedes the data of a file of these tensors, and the order in which they follow it.
struct SafetensorsLayout {
  std::string header;
  std::vector<std::string> keys;
};

// It reads types and shapes alone. `format` is the one piece of metadata, if it is not empty.
SafetensorsLayout lay_out_safetensors(const std::unordered_map<std::string, Tensor>& tensors,
                                      std::string_view format = {});

// Equal tensors give equal bytes.
void write_safetensors(const std::filesystem::path& file,
                       const std::unordered_map<std::string, Tensor>& tensors, std::string_view format = {});

}  // namespace lockstep
