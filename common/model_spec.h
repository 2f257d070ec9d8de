// A decoder-only transformer, as a Hugging Face config.json describes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor.h"

namespace lockstep {

struct ParameterSpec {
  std::string name;
  Shape shape;

  bool operator==(const ParameterSpec&) const = default;
};

// Rotary positions. The fields are transformers' `rope_parameters`, with its defaults filled in.
struct RopeSpec {
  enum class Scaling { kNone, kLinear, kLlama3, kYarn };

  double theta = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  int64_t original_max_positions = 0;  // llama3 and yarn.
  double low_freq_factor = 1;          // llama3.
  double high_freq_factor = 4;
  double beta_fast = 32;  // yarn.
  double beta_slow = 1;
  bool truncate = true;
  double attention_factor = 1;  // Multiplies both cos and sin.
};

// An expert computes down · (silu(gate · x) ⊙ up · x). Its matrices are [width, hidden], [width, hidden] and
// [hidden, width].
enum ExpertMatrix { kExpertGate, kExpertUp, kExpertDown };

// How a file or a trace names experts: each matrix alone, or stacked by layer with gate and up fused.
enum class ExpertForm { kSingle, kStacked };

// A logical matrix, as elements [offset, offset + its size) of a stored tensor.
struct StoredPlace {
  ParameterSpec stored;
  int64_t offset = 0;
};

struct ExpertSpec {
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t width = 0;
  bool renormalise = true;      // A token's weights are scaled to sum to 1.
  double balancing_weight = 0;  // Of the balancing loss; 0 leaves it out.
  std::vector<bool> layers;     // Which have experts in place of the feed-forward block. Empty if none has.
  ExpertForm form = ExpertForm::kSingle;  // The one that parameters() lists.
};

// LoRA: the linear module's matrix is its weight + scaling · up · down, of [out, rank] and [rank, in].
struct AdapterSpec {
  std::string module;
  double scaling = 1;
  int64_t rank = 0;

  std::string down_name() const { return module + ".lora_A.weight"; }
  std::string up_name() const { return module + ".lora_B.weight"; }
};

struct ModelSpec {
  std::string model_type = "llama";
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;  // May be 0, which makes the feed-forward weights zero-sized.
  int64_t layer_count = 0;
  int64_t head_count = 0;
  int64_t kv_head_count = 0;
  int64_t head_dim = 0;  // Even.
  double rms_norm_eps = 1e-6;
  double initializer_range = 0.02;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;  // On o_proj.
  bool mlp_bias = false;
  bool qk_norm = false;                 // RMS norm over each query and key head, before the rotation.
  std::optional<int64_t> pad_token_id;  // This embedding row gets no gradient from the lookup.
  RopeSpec rope;
  // Per layer: a query at position p sees keys in (p - window, p]. 0, or an empty list, means no limit.
  std::vector<int64_t> sliding_windows;

  ExpertSpec experts;
  std::vector<AdapterSpec> adapters;  // Only traces have them, and only the reference computes them.

  int64_t window_of(int64_t layer) const { return sliding_windows.empty() ? 0 : sliding_windows.at(layer); }

  // In transformers' names and registration order. A tied head appears once, as the embedding.
  // Adapters come last.
  std::vector<ParameterSpec> parameters() const;

  bool has_experts() const { return !experts.layers.empty(); }
  bool is_sparse(int64_t layer) const { return has_experts() && experts.layers.at(layer); }
  // The one mapping from logical matrices to the names of `experts.form`. A router is [count, hidden].
  ParameterSpec router(int64_t layer) const;
  StoredPlace expert_matrix(int64_t layer, int64_t expert, ExpertMatrix matrix) const;
  ModelSpec in_form(ExpertForm form) const;
};

}  // namespace lockstep
