// Some of a tensor's elements, which a record holds in place of all.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/tensor.h"

namespace lockstep {

// A position counts the elements of the whole tensor, row by row. An index counts those of the sample, which
// holds its runs end to end.
class ElementSample {
 public:
  struct Run {
    int64_t begin;
    int64_t end;
  };

  // Adds positions [begin, end), which lie behind all earlier ones.
  void append(int64_t begin, int64_t end);

  const std::vector<Run>& runs() const { return runs_; }
  int64_t count() const { return indices_.back(); }
  // The fewest elements that the whole tensor can have.
  int64_t extent() const { return runs_.empty() ? 0 : runs_.back().end; }

  int64_t position_of(int64_t index) const;
  // How many sampled elements lie before `position`.
  int64_t count_before(int64_t position) const;

  // The sample of a whole tensor, with one axis. Only the sampled elements are touched.
  Tensor gather(const Tensor& whole) const;

  template <typename T>
  std::vector<T> gather(std::span<const T> whole) const {
    std::vector<T> values;
    values.reserve(count());
    for (const Run& run : runs_)
      values.insert(values.end(), whole.begin() + run.begin, whole.begin() + run.end);
    return values;
  }

 private:
  std::vector<Run> runs_;
  std::vector<int64_t> indices_ = {0};  // Of each run's first element, and then the count.
};

}  // namespace lockstep
