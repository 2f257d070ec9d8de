#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/html/charts.h"

namespace lockstep::cli::html {
namespace {

using Ramp = std::array<std::array<int, 3>, 5>;

// Both rise steadily in lightness. A tensor that passes gets the calm one.
constexpr Ramp kHot = {{{16, 12, 48}, {92, 24, 120}, {190, 56, 110}, {248, 132, 84}, {253, 236, 170}}};
constexpr Ramp kCalm = {{{12, 24, 52}, {24, 66, 122}, {44, 116, 176}, {112, 178, 214}, {214, 238, 246}}};
constexpr int kLevels = 24;
constexpr double kTallest = 384;  // Pixels.
constexpr double kLabelHeight = 15;

std::string colour(const Ramp& ramp, double share) {
  const double at = share * (static_cast<double>(ramp.size()) - 1);
  const size_t stop = std::min(static_cast<size_t>(at), ramp.size() - 2);
  std::string text = "#";
  for (size_t channel = 0; channel < 3; ++channel)
    text += fmt::format("{:02x}", std::lround(std::lerp(ramp[stop][channel], ramp[stop + 1][channel],
                                                        at - static_cast<double>(stop))));
  return text;
}

// A few outliers must not darken all the rest, unless they are all that there is to see.
double brightest(const Json::Value& cells) {
  std::vector<double> values = {0};
  for (const Json::Value& cell : cells) {
    if (cell.isNumeric() && std::isfinite(cell.asDouble())) values.push_back(cell.asDouble());
  }
  std::sort(values.begin(), values.end());
  return std::max(values[values.size() * 99 / 100], values.back() / 4);
}

void draw_cells(Node svg, const Json::Value& map, const Ramp& ramp, double top) {
  const int columns = map["grid_columns"].asInt();
  std::array<std::string, kLevels> paths;
  int index = -1;
  for (const Json::Value& cell : map["cells"]) {
    ++index;
    if (cell.isNull()) continue;
    const double value = cell.asDouble();
    const int level = value == 0 ? 0 : (value < top ? static_cast<int>(value / top * kLevels) : kLevels - 1);
    paths.at(level) += fmt::format("M{} {}h1", index % columns, index / columns);
  }
  const Node cells = svg.add("g").set("transform", "translate(0 .5)");
  for (int level = 0; level < kLevels; ++level) {
    if (!paths[level].empty())
      cells.add("path").set("stroke", colour(ramp, level / (kLevels - 1.0))).set("d", paths[level]);
  }
}

// A shard that ends inside a row leaves a step in its boundary.
void draw_shards(Node svg, Node owners, const Json::Value& map, double height) {
  const int64_t columns = map["columns"].asInt64();
  const double rows = map["rows"].asDouble();
  const double row_height = map["grid_rows"].asDouble() / rows;
  const double width = map["grid_columns"].asDouble();
  const double count = rows * static_cast<double>(columns);
  std::string path;
  for (const Json::Value& shard : map["shards"]) {
    const int64_t begin = shard["begin"].asInt64();
    const int64_t row = begin / columns;
    if (begin > 0) {
      const double y = static_cast<double>(row) * row_height;
      path +=
          fmt::format("M0 {:.4g}H{:.4g}V{:.4g}H{}", begin % columns == 0 ? y : y + row_height,
                      width * static_cast<double>(begin % columns) / static_cast<double>(columns), y, width);
    }
    const double pixels = height * (shard["end"].asDouble() - shard["begin"].asDouble()) / count;
    const std::string rank = fmt::format("rank {}", shard["rank"].asInt());
    const Node owner = owners.add("div")
                           .set("style", fmt::format("top:{:.1f}px;height:{:.1f}px",
                                                     height * shard["begin"].asDouble() / count + 1,
                                                     std::max(1.0, pixels - 2)))
                           .set("title", fmt::format("{}: elements [{}, {}), error {}", rank, begin,
                                                     shard["end"].asInt64(), number(shard["error"])));
    if (pixels >= kLabelHeight) owner.add("b", "", rank);
    if (pixels >= 2 * kLabelHeight) owner.add("span", "", number(shard["error"]));
  }
  for (const char* style : {"edge halo", "edge"}) {
    if (!path.empty()) svg.add("path", style).set("d", path);
  }
}

}  // namespace

void draw_heat_map(Node parent, const Json::Value& map, std::string_view against) {
  if (map.isNull()) return;
  const bool fails = !(map["ratio"].asDouble() <= 1);
  const Ramp& ramp = fails ? kHot : kCalm;
  std::vector<std::string> shape;
  for (const Json::Value& extent : map["shape"]) shape.push_back(extent.asString());
  const Node card = section(parent, fails ? "Where the error lies" : "The matrix nearest to its bound");
  const Node caption = card.add("p", "caption", map["quantity"].asString() + " of ");
  caption.add("code", "", map["parameter"].asString());
  caption.text(fmt::format(" ({}) at step {}, {}", fmt::join(shape, " × "), map["step"].asInt64(), against));

  const double height = std::min(kTallest, 24 * map["grid_rows"].asDouble());
  const Node heat = card.add("div", "heat").set("style", fmt::format("grid-template-rows:{}px", height));
  const Node svg =
      heat.add("svg")
          .set("viewBox", fmt::format("0 0 {} {}", map["grid_columns"].asInt(), map["grid_rows"].asInt()))
          .set("preserveAspectRatio", "none")
          .set("role", "img")
          .set("aria-label", "heat map of the error");
  const double top = brightest(map["cells"]);
  draw_cells(svg, map, ramp, top);
  draw_shards(svg, heat.add("div", map["shards"].empty() ? "" : "owners"), map, height);

  const Node key = heat.add("div");
  std::vector<std::string> stops;
  for (size_t i = 0; i < ramp.size(); ++i)
    stops.push_back(colour(ramp, static_cast<double>(i) / (static_cast<double>(ramp.size()) - 1)));
  key.add("div", "ramp")
      .set("style", fmt::format("background:linear-gradient(90deg,{})", fmt::join(stops, ",")));
  const Node ends = key.add("div", "ends");
  for (const std::string& label :
       {std::string("0"), std::string("error, relative to a typical element"), number(top)})
    ends.add("span", "", label);
  if (map["shards"].empty() && map["shard_count"].asInt() > 0)
    card.add("p", "dim", fmt::format("Its {} shards are too many to draw.", map["shard_count"].asInt()));
}

}  // namespace lockstep::cli::html
