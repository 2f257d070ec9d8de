// The table of DeepSpeed's known bugs.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "common/config/known_bugs.h"

namespace lockstep {

inline constexpr Release kEver = {0, 0, 0};     // No first release is known.
inline constexpr Release kOpen = {9999, 0, 0};  // No release with a fix is known.

// One way in which DeepSpeed may run the config. There are several where it leaves a choice to the caller.
struct DeepSpeedRun : Settings {
  std::optional<int64_t> largest_muon_matrix;  // Empty without a model.
  bool makes_leaves = false;                   // Of the modules below a granularity threshold.

  int stage() const { return plan.stage; }
  bool several_ranks() const { return plan.ranks > 1; }
  bool accumulates_in_fp32() const { return precision.accumulate == DType::kF32; }
  bool sums_wider() const { return accumulates_in_fp32() && (precision.fp16 || precision.bf16); }
  bool offloads() const { return zero.offload_optimizer; }
  bool overlaps() const { return stage_1_or_2() && plan.overlap_comm && several_ranks(); }
  bool fused_adam() const { return has_word("adam adamw", optimizer.type) && !optimizer.torch_adam; }
  // DeepSpeed's separate bf16 optimizer takes the place of ZeRO's.
  bool bf16_wrapper() const { return stage() == 1 && precision.bf16 && accumulates_in_fp32() && !offloads(); }
  bool muon_in_stage_1_or_2() const { return muon() && stage_1_or_2() && !offloads() && !bf16_wrapper(); }
  bool muon_in_stage_3() const { return muon() && stage() == 3 && !plan.reduce_scatter; }
  bool orthogonalises() const {
    return muon_in_stage_1_or_2() || (muon_in_stage_3() && zero.contiguous_gradients);
  }
};

// What a model can show or rule out.
enum class ModelTrait { kNone, kExperts, kEmptyParameter, kTiedHead, kLargeMatrix };

struct KnownBug {
  std::string_view id;
  Release first;
  Release fixed;
  bool (*triggers)(const DeepSpeedRun&);
  std::string_view effect;
  Exposure exposure = Exposure::kCertain;
  std::string_view condition;
  ModelTrait trait = ModelTrait::kNone;
};

std::span<const KnownBug> all_known_bugs();

}  // namespace lockstep
