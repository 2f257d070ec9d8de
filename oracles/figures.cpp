#include "oracles/figures.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/json.h"

namespace lockstep::oracles {
namespace {

constexpr int64_t kMostColumns = 64;
constexpr size_t kMostTensors = 40;
constexpr int64_t kMostCellsOnASide = 80;
constexpr size_t kMostShards = 64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// "layers.12.mlp.weight" becomes "layers.*.mlp.weight".
std::string without_numbers(std::string_view name) {
  std::string result;
  for (size_t begin = 0; begin <= name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    const std::string_view part = name.substr(begin, end - begin);
    const bool number = !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
    result.append(begin == 0 ? "" : ".").append(number ? "*" : part);
    begin = end + 1;
  }
  return result;
}

}  // namespace

HeatMap::HeatMap(Shape shape, std::vector<Shard> shards)
    : shape_(std::move(shape)),
      shards_(std::move(shards)),
      columns_(std::max<int64_t>(1, shape_.empty() ? 1 : shape_.back())),
      rows_(std::max<int64_t>(1, element_count(shape_) / columns_)),
      grid_columns_(std::min(columns_, kMostCellsOnASide)),
      grid_rows_(std::min(rows_, kMostCellsOnASide)),
      cells_(grid_rows_ * grid_columns_),
      by_shard_(shards_.size()) {}

void HeatMap::add(int64_t position, double recorded, double expected) {
  const auto count = [](Mean& mean, double value) { mean = {mean.squares + value * value, mean.count + 1}; };
  const int64_t row = position / columns_ * grid_rows_ / rows_;
  count(cells_[row * grid_columns_ + position % columns_ * grid_columns_ / columns_], recorded - expected);
  const auto shard =
      std::partition_point(shards_.begin(), shards_.end(), [&](const Shard& s) { return s.end <= position; });
  if (shard != shards_.end()) count(by_shard_[shard - shards_.begin()], recorded - expected);
  if (std::isfinite(expected)) count(expected_, expected);
}

Json::Value HeatMap::to_json(const Measure& measure) const {
  if (expected_.count == 0) return {};
  const auto root = [](const Mean& mean) {
    return std::sqrt(mean.squares / static_cast<double>(mean.count));
  };
  const double unit = expected_.squares > 0 ? root(expected_) : 1;
  const auto relative = [&](const Mean& mean) {
    return mean.count == 0 ? Json::Value() : Json::Value(root(mean) / unit);
  };
  Json::Value json;
  json["step"] = measure.step;
  json["parameter"] = std::string(measure.parameter);
  json["quantity"] = std::string(measure.quantity);
  json["error"] = measure.error;
  json["ratio"] = measure.ratio;
  json["shape"] = to_json_list(shape_);
  json["rows"] = rows_;
  json["columns"] = columns_;
  json["grid_rows"] = grid_rows_;
  json["grid_columns"] = grid_columns_;
  for (const Mean& cell : cells_) json["cells"].append(relative(cell));
  json["shard_count"] = shards_.size();
  for (size_t i = 0; i < shards_.size() && shards_.size() <= kMostShards; ++i) {
    Json::Value& entry = json["shards"].append(Json::objectValue);
    entry["rank"] = shards_[i].rank;
    entry["begin"] = shards_[i].begin;
    entry["end"] = shards_[i].end;
    entry["error"] = relative(by_shard_[i]);
  }
  return json;
}

void Figures::keep(Rows& rows, std::string_view name, size_t column, const Worst& worst) {
  auto row = rows.find(name);
  if (row == rows.end()) row = rows.emplace(name, Row{rows.size(), std::vector<Worst>(kMostColumns)}).first;
  row->second.columns[column].keep(worst);
}

void Figures::halve_columns() {
  steps_per_column_ *= 2;
  column_count_ = (column_count_ + 1) / 2;
  for (Rows* rows : {&tensors_, &quantities_}) {
    for (auto& [name, row] : *rows) {
      std::vector<Worst> merged(kMostColumns);
      for (size_t i = 0; i < kMostColumns; ++i) merged[i / 2].keep(row.columns[i]);
      row.columns = std::move(merged);
    }
  }
}

void Figures::add(const Measure& measure) {
  while (measure.step / steps_per_column_ >= kMostColumns) halve_columns();
  const auto column = static_cast<size_t>(measure.step / steps_per_column_);
  column_count_ = std::max(column_count_, column + 1);
  const double ratio = std::isnan(measure.ratio) ? kInfinity : measure.ratio;
  const Worst worst = {ratio, measure.error, ratio > 0 ? measure.error / ratio : measure.detectable};
  keep(quantities_, measure.quantity, column, worst);
  if (!measure.parameter.empty()) keep(tensors_, measure.parameter, column, worst);
}

bool Figures::takes(const Candidate& candidate) {
  const auto merit = [](const Candidate& c) {
    const bool fails = !(c.ratio <= 1);
    return std::tuple(fails, c.is_matrix, fails && c.is_cut, c.ratio);
  };
  if (drawn_ &&
      ((!(drawn_->ratio <= 1) && candidate.step > drawn_->step) || !(merit(candidate) > merit(*drawn_))))
    return false;
  drawn_ = candidate;
  return true;
}

// If there are too many, layers share a row. If there still are, the worst stay.
Figures::Rows Figures::shown_tensors() const {
  if (tensors_.size() <= kMostTensors) return tensors_;
  Rows rows;
  for (const auto& [name, row] : tensors_) {
    const std::string pattern = without_numbers(name);
    Row& shared = rows.try_emplace(pattern, row).first->second;
    shared.order = std::min(shared.order, row.order);
    for (size_t i = 0; i < column_count_; ++i) shared.columns[i].keep(row.columns[i]);
  }
  std::vector<std::pair<double, std::string>> ranked;
  for (const auto& [name, row] : rows) {
    Worst worst;
    for (const Worst& column : row.columns) worst.keep(column);
    ranked.emplace_back(-worst.ratio, name);
  }
  std::sort(ranked.begin(), ranked.end());
  for (size_t i = kMostTensors; i < ranked.size(); ++i) rows.erase(ranked[i].second);
  return rows;
}

Json::Value Figures::to_json() const {
  const auto list = [&](const Rows& rows,
                        std::initializer_list<std::pair<const char*, double Worst::*>> fields) {
    std::map<size_t, Json::Value> ordered;
    for (const auto& [name, row] : rows) {
      Json::Value& entry = ordered[row.order];
      entry["name"] = name;
      for (size_t i = 0; i < column_count_; ++i) {
        const Worst& worst = row.columns[i];
        for (const auto& [key, member] : fields)
          entry[key].append(worst.ratio < 0 ? Json::Value() : Json::Value(worst.*member));
      }
    }
    Json::Value json = Json::arrayValue;
    for (auto& [order, entry] : ordered) json.append(std::move(entry));
    return json;
  };
  Json::Value json;
  json["steps_per_column"] = steps_per_column_;
  json["tensor_count"] = tensors_.size();
  json["tensors"] = list(shown_tensors(), {{"ratios", &Worst::ratio}});
  json["quantities"] = list(quantities_, {{"errors", &Worst::error}, {"bounds", &Worst::bound}});
  json["heat_map"] = heat_map_;
  return json;
}

}  // namespace lockstep::oracles
