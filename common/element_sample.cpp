#include "common/element_sample.h"

#include <algorithm>
#include <cstring>

#include "common/error.h"

namespace lockstep {

void ElementSample::append(int64_t begin, int64_t end) {
  LOCKSTEP_CHECK(extent() <= begin && begin <= end);
  if (begin == end) return;
  runs_.push_back({begin, end});
  indices_.push_back(count() + end - begin);
}

int64_t ElementSample::position_of(int64_t index) const {
  LOCKSTEP_CHECK(0 <= index && index < count());
  const auto run = std::upper_bound(indices_.begin(), indices_.end(), index) - indices_.begin() - 1;
  return runs_[run].begin + index - indices_[run];
}

int64_t ElementSample::count_before(int64_t position) const {
  const auto run =
      std::partition_point(runs_.begin(), runs_.end(), [&](const Run& r) { return r.end <= position; });
  if (run == runs_.end()) return count();
  return indices_[run - runs_.begin()] + std::max<int64_t>(0, position - run->begin);
}

Tensor ElementSample::gather(const Tensor& whole) const {
  LOCKSTEP_CHECK(extent() <= whole.count());
  Tensor sample(whole.dtype(), {count()});
  const int64_t width = size_bytes(whole.dtype());
  for (size_t i = 0; i < runs_.size(); ++i) {
    std::memcpy(sample.mutable_data() + indices_[i] * width, whole.data() + runs_[i].begin * width,
                (runs_[i].end - runs_[i].begin) * width);
  }
  return sample;
}

}  // namespace lockstep
