// The drawings of a page. Each takes JSON of the form that oracles/figures.h or sim_timeline.h states.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cli/html/markup.h"

namespace lockstep::cli::html {

struct Series {
  std::string label;
  std::string style;   // "error", "bound", "a" or "b".
  Json::Value values;  // Null where there is none.
};

// Values by step. An "error" is marked where it lies above the "bound". Draws nothing if there is no value.
void draw_lines(Node parent, std::string_view title, std::span<const Series> series, bool logarithmic,
                int64_t steps_per_value = 1);

// One quantity's error and bound by step.
void draw_quantity(Node parent, const Json::Value& figures, const std::string& name);

// Each adds a section, if there is anything to draw.
void draw_errors(Node parent, const Json::Value& figures);
void draw_heat_map(Node parent, const Json::Value& map, std::string_view against);
void draw_timelines(Node parent, const Json::Value& timelines);

}  // namespace lockstep::cli::html
