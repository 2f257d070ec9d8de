#include "cli/html/charts.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep::cli::html {
namespace {

constexpr double kWidth = 300;
constexpr double kLeft = 42;
constexpr double kRight = kWidth - 12;
constexpr double kTop = 8;
constexpr double kBottom = 118;
constexpr int kMostPoints = 256;
constexpr int kMostMarkers = 24;
constexpr int kTicks = 4;

struct Band {
  double most;  // Error over bound.
  const char* style;
  const char* label;
};
constexpr std::array<Band, 5> kBands = {{{0.1, "r0", "under 0.1"},
                                         {0.5, "r1", "to 0.5"},
                                         {1, "r2", "to 1"},
                                         {10, "r3", "fails, to 10"},
                                         {HUGE_VAL, "r4", "fails, above 10"}}};

// From values to heights. On a logarithmic one, 0 lies at the foot and what is not finite at the top.
class Scale {
 public:
  Scale(std::span<const Series> series, bool logarithmic) : logarithmic_(logarithmic) {
    for (const Series& one : series) {
      for (const Json::Value& value : one.values) {
        if (!value.isNumeric() || !std::isfinite(level(value.asDouble()))) continue;
        low_ = std::min(low_, level(value.asDouble()));
        high_ = std::max(high_, level(value.asDouble()));
      }
    }
    if (empty()) return;
    constexpr double kMostDecades = 20;
    if (logarithmic) low_ = std::max(low_, high_ - kMostDecades);
    const double span = std::max(high_ - low_, logarithmic ? 1 : 1e-3 * std::max(1e-30, std::abs(high_)));
    const double power = std::pow(10, std::floor(std::log10(span / kTicks)));
    tick_ = logarithmic ? std::ceil(span / kTicks) : power * std::ceil(span / kTicks / power);
    low_ = tick_ * std::floor(low_ / tick_);
    high_ = std::max(low_ + tick_, tick_ * std::ceil(high_ / tick_));
  }

  bool empty() const { return low_ > high_; }
  double y(double value) const { return height(std::isnan(value) ? high_ : level(value)); }

  void draw(Node svg) const {
    for (int i = 0; i <= 2 * kTicks && low_ + (i - 0.5) * tick_ < high_; ++i) {
      const double at = low_ + i * tick_;
      svg.shape("line", "rule", {{"x1", kLeft}, {"x2", kRight}, {"y1", height(at)}, {"y2", height(at)}});
      svg.shape("text", "", {{"x", kLeft - 5}, {"y", height(at) + 3}})
          .set("text-anchor", "end")
          .text(logarithmic_ && std::abs(at) > 2
                    ? fmt::format("1e{:.0f}", at)
                    : fmt::format("{:.5g}", logarithmic_ ? std::pow(10, at) : at));
    }
  }

 private:
  double level(double value) const { return logarithmic_ ? std::log10(value) : value; }
  double height(double at) const {
    return kBottom - (kBottom - kTop) * std::clamp((at - low_) / (high_ - low_), 0.0, 1.0);
  }

  bool logarithmic_;
  double low_ = HUGE_VAL;
  double high_ = -HUGE_VAL;
  double tick_ = 1;
};

void add_key(Node legend, std::string_view style, std::string_view label) {
  const Node key = legend.add("span");
  key.add("i", style);
  key.text(label);
}

void draw_strips(Node parent, const Json::Value& figures) {
  const Json::Value& tensors = figures["tensors"];
  const int columns = static_cast<int>(tensors[0]["ratios"].size());
  const int64_t stride = figures["steps_per_column"].asInt64();
  const Node legend = parent.add("div", "legend");
  for (const Band& band : kBands) add_key(legend, band.style, band.label);
  const Node grid = parent.add("div", "strips");
  grid.add("span");
  const Node ends = grid.add("div", "ends");
  ends.add("span", "", "step 0");
  if (columns > 1)
    ends.add("span", "", fmt::format("{}{}", stride > 1 ? "from " : "", (columns - 1) * stride));
  grid.add("span", "dim", "worst");
  for (const Json::Value& tensor : tensors) {
    grid.add("span", "mono", tensor["name"].asString());
    std::array<std::string, kBands.size()> paths;
    double worst = 0;
    for (int column = 0; column < columns; ++column) {
      const Json::Value& ratio = tensor["ratios"][column];
      if (ratio.isNull()) continue;
      worst = std::max(worst, ratio.asDouble());
      const auto band = std::find_if(kBands.begin(), kBands.end(),
                                     [&](const Band& b) { return ratio.asDouble() <= b.most; });
      paths.at(band - kBands.begin()) +=
          fmt::format("M{} .5h{:.3g}", column, 1 - std::min(0.1, 0.003 * columns));
    }
    const Node svg =
        grid.add("svg").set("viewBox", fmt::format("0 0 {} 1", columns)).set("preserveAspectRatio", "none");
    for (size_t i = 0; i < paths.size(); ++i) {
      if (!paths[i].empty()) svg.add("path", kBands[i].style).set("d", paths[i]);
    }
    grid.add("span", worst > 1 ? "over" : "dim", number(worst));
  }
}

}  // namespace

void draw_lines(Node parent, std::string_view title, std::span<const Series> series, bool logarithmic,
                int64_t steps_per_value) {
  const Scale scale(series, logarithmic);
  if (scale.empty()) return;
  const int count = static_cast<int>(series.front().values.size());
  const auto x = [&](int i) {
    return kLeft + 8 + (kRight - kLeft - 16) * (count == 1 ? 0.5 : i / (count - 1.0));
  };
  const Node figure = parent.add("figure");
  const Node legend = figure.add("div", "legend");
  legend.add("h3", "", title).set("style", "color:var(--ink);margin-right:auto");
  const Node svg = figure.add("svg")
                       .set("viewBox", fmt::format("0 0 {} {}", kWidth, kBottom + 18))
                       .set("role", "img")
                       .set("aria-label", title);
  scale.draw(svg);
  for (int i = 0; i < count; i += (count + kTicks) / (kTicks + 1)) {
    svg.shape("text", "", {{"x", x(i)}, {"y", kBottom + 14}})
        .set("text-anchor", "middle")
        .text(fmt::format("{}{}", i == 0 ? "step " : "", i * steps_per_value));
  }
  for (const Series& one : series) {
    if (series.size() > 1) add_key(legend, one.style, one.label);
    const Node line = svg.add("path", "series " + one.style);
    std::string path;
    for (int i = 0; i < count; i += (count + kMostPoints - 1) / kMostPoints) {
      if (!one.values[i].isNumeric()) continue;
      const double value = one.values[i].asDouble();
      path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', x(i), scale.y(value));
      const bool over = one.style == "error" && !(value <= series.front().values[i].asDouble());
      if (!over && count > kMostMarkers) continue;
      svg.shape("circle", over ? "over" : one.style,
                {{"cx", x(i)}, {"cy", scale.y(value)}, {"r", over ? 4 : 2.5}})
          .add("title", "", fmt::format("step {}: {} {}", i * steps_per_value, one.label, number(value)));
    }
    line.set("d", path);
  }
}

void draw_quantity(Node parent, const Json::Value& figures, const std::string& name) {
  for (const Json::Value& quantity : figures["quantities"]) {
    if (quantity["name"] != name) continue;
    const std::array series = {Series{"bound", "bound", quantity["bounds"]},
                               Series{"error", "error", quantity["errors"]}};
    draw_lines(parent, name, series, /*logarithmic=*/true, figures["steps_per_column"].asInt64());
  }
}

void draw_errors(Node parent, const Json::Value& figures) {
  if (figures["quantities"].empty()) return;
  const int64_t stride = figures["steps_per_column"].asInt64();
  const Node charts = section(parent, "Error against bound, by step",
                              "The relative L2 error of the comparison that came nearest to its bound. The "
                              "bound is what rounding explains.")
                          .add("div", "charts");
  for (const Json::Value& quantity : figures["quantities"])
    draw_quantity(charts, figures, quantity["name"].asString());
  if (figures["tensors"].empty()) return;
  std::string caption = "Each cell is the tensor's worst comparison in " +
                        (stride > 1 ? fmt::format("{} steps.", stride) : "one step.");
  if (figures["tensor_count"].asUInt() > figures["tensors"].size())
    caption += fmt::format(" Of {} tensors, layers share a row, and the worst rows are shown.",
                           figures["tensor_count"].asUInt());
  draw_strips(section(parent, "Error over bound, by tensor", caption), figures);
}

}  // namespace lockstep::cli::html
