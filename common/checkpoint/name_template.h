// Lightning's templates for the names of checkpoints, such as "{step}-{val_loss:.4f}".
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/checkpoint/number.h"

namespace lockstep::checkpoint {

// A field is {key} or {key:format}, with Python's [sign][0][width][.precision][d|f|e|E|g|G] as the format.
// It prints as key=value, or as the bare value if the text before it ends in "=".
class NameTemplate {
 public:
  // Throws InputError for bad syntax.
  explicit NameTemplate(std::string text);

  const std::string& text() const { return text_; }
  bool uses(std::string_view key) const;

  // For start-up. `offered` holds every key that the trainer has, each with any value of the right type.
  // Throws InputError unless all such values give a name that is one safe path component.
  void check(const Metrics& offered) const;
  // `values` has the keys and types that passed check().
  std::string format(const Metrics& values) const;
  // The values in `body`, which is a name without its suffixes. Each field may have its "key=" or not.
  // Empty if the name does not fit, or fits in two ways.
  std::optional<Metrics> parse(std::string_view body) const;

 private:
  struct Slot {
    std::string before;  // The text since the previous field.
    std::string key;
    std::string format;
    size_t width = 0;
    int precision = -1;
    char type = 0;

    bool could_print(std::string_view number) const;
  };
  struct Search;

  [[noreturn]] void refuse(std::string_view problem) const;

  std::string text_;
  std::vector<Slot> slots_;
  std::string tail_;
};

}  // namespace lockstep::checkpoint
