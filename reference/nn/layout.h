// Which parameter plays which part. Each is named by its position in Layout::parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/model_spec.h"

namespace lockstep::reference::nn {

inline constexpr int kAbsent = -1;

struct AdapterLayout {
  int down = kAbsent;
  int up = kAbsent;
  double scaling = 0;
};

struct LinearLayout {
  int weight;
  int bias;  // May be kAbsent.
  AdapterLayout adapter;
};

struct AttentionLayout {
  LinearLayout query, key, value, output;
  int query_norm, key_norm;  // Both may be kAbsent.
  int64_t window;            // 0 for none.
};

struct FeedForwardLayout {
  LinearLayout gate, up, down;
};

struct ExpertsLayout {
  int64_t layer;
  LinearLayout router;
  std::vector<FeedForwardLayout> experts;
};

struct LayerLayout {
  int attention_norm;
  AttentionLayout attention;
  int feed_forward_norm;
  FeedForwardLayout feed_forward;
  std::optional<ExpertsLayout> experts;  // In place of feed_forward.
};

struct Layout {
  explicit Layout(const ModelSpec& spec);

  // Where a parameter lies among those that the spec lists.
  struct Place {
    int stored = kAbsent;
    int64_t offset = 0;
    int64_t parts = 0;  // How many matrices that tensor stacks; 0 if it is no stack.
  };

  std::vector<ParameterSpec> parameters;  // Each expert's matrices stand alone.
  std::vector<Place> places;              // By parameter.
  int embedding;
  std::vector<LayerLayout> layers;
  int final_norm;
  int head;  // The embedding, if they are tied.
  AdapterLayout head_adapter;
};

}  // namespace lockstep::reference::nn
