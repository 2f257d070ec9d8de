// What a report's page draws. Its size does not grow with the model or the run.
#pragma once

#include <json/value.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor.h"
#include "oracles/report.h"

namespace lockstep::oracles {

// Where in a tensor its error lies. Leading axes count as rows.
class HeatMap {
 public:
  HeatMap(Shape shape, std::vector<Shard> shards);

  // `position` counts row by row. Elements that are never added leave their cells empty.
  void add(int64_t position, double recorded, double expected);

  // `cells` holds, row by row, the root mean square of the error over that of the whole expected tensor.
  // Each of `shards` has its `error` in the same unit.
  Json::Value to_json(const Measure& measure) const;

 private:
  struct Mean {
    double squares = 0;
    int64_t count = 0;
  };

  Shape shape_;
  std::vector<Shard> shards_;
  int64_t columns_;
  int64_t rows_;
  int64_t grid_columns_;
  int64_t grid_rows_;
  std::vector<Mean> cells_;
  std::vector<Mean> by_shard_;
  Mean expected_;
};

class Figures {
 public:
  struct Candidate {
    int64_t step;
    double ratio;
    bool is_matrix;
    bool is_cut;  // Into several shards.
  };

  void add(const Measure& measure);

  // Whether this tensor says more than all earlier ones, and so is to be the heat map. Only the first step
  // that fails is shown.
  bool takes(const Candidate& candidate);
  void set_heat_map(Json::Value map) { heat_map_ = std::move(map); }

  // `steps_per_column`; `tensors`, each with a `name` and by column its worst `ratios`; `quantities`, each
  // with a `name` and the `errors` and `bounds` of those worst comparisons; and `heat_map`. Gaps are null.
  Json::Value to_json() const;

 private:
  struct Worst {
    double ratio = -1;  // Negative while there is none.
    double error = 0;
    double bound = 0;

    void keep(const Worst& other) { *this = other.ratio > ratio ? other : *this; }
  };
  struct Row {
    size_t order;
    std::vector<Worst> columns;
  };
  using Rows = std::map<std::string, Row, std::less<>>;

  static void keep(Rows& rows, std::string_view name, size_t column, const Worst& worst);
  void halve_columns();
  Rows shown_tensors() const;

  int64_t steps_per_column_ = 1;
  size_t column_count_ = 0;
  Rows tensors_;
  Rows quantities_;
  std::optional<Candidate> drawn_;
  Json::Value heat_map_;
};

}  // namespace lockstep::oracles
