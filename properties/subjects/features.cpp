#include "properties/subjects/features.h"

#include <algorithm>
#include <regex>

#include "common/field.h"

namespace lockstep::properties::subjects {
namespace {

struct Size {
  std::string_view feature;
  std::string_view values = {};  // Empty for the table's own.
};

// The usual values come first. Frameworks stumble over the smallest ones for reasons of their own, and
// shrinking would slip from one fault to those.
constexpr Size kSizes[] = {{"steps"},
                           {"length", "4,5,6:9 3,2,9:1"},
                           {"layers"},
                           {"vocabulary", "5,7,8,11,16:8 3,33:1"},
                           {"hidden", "even=4,6,8:12 odd=5,7:5 tiny=2,3:1 wide=12,19:1"},
                           {"feed_forward", "wider=4,5,8,11,12:12 narrow=1,2,3:2"},
                           {"kv_heads"},
                           {"query_group"},
                           {"head_size"},
                           {"weight_scale"},
                           {"micro_batch"},
                           {"rate"}};

// The table's labels. Each rank is a process here, so there are fewer.
constexpr std::string_view kRanks = "1:6 2:60 3:20 4:10 5,6:2 7,8,12,16:1 17,24,33,64,101,128:0.1";

const Size* find_size(std::string_view feature) {
  const Size* size =
      std::find_if(std::begin(kSizes), std::end(kSizes), [&](const Size& s) { return s.feature == feature; });
  return size == std::end(kSizes) ? nullptr : size;
}

const fuzz::FeatureRow* find_row(std::string_view feature) {
  const auto rows = fuzz::feature_rows();
  const auto row = std::find_if(rows.begin(), rows.end(), [&](const auto& r) { return r.name == feature; });
  return row == rows.end() ? nullptr : &*row;
}

std::string name_in(const Field& field, const char* pattern, std::string_view wanted) {
  if (!std::regex_match(field.text(), std::regex(pattern))) field.expected(wanted);
  return field.text();
}

}  // namespace

bool is_size(std::string_view feature) { return find_size(feature) != nullptr; }

void SubjectFeatures::fit(fuzz::Space& space, const Json::Value& features) {
  const Field named(features, "the subject's features");
  for (const fuzz::FeatureRow& row : fuzz::feature_rows()) {
    const std::optional<size_t> index = space.find(row.name);
    if (!index) continue;
    const fuzz::Feature& feature = space.features()[*index];
    if (feature.row.values != row.values || feature.labels.size() == 1) continue;  // The user's choice.
    const Field field = named[row.name];
    const Size* size = find_size(row.name);
    if (size != nullptr && !size->values.empty()) {
      fuzz::FeatureRow usual = row;
      usual.values = field["values"].present() ? keep(field["values"].text()) : size->values;
      space.define(usual);
    }
    if (row.name == "ranks") space.define({row.name, row.part, kRanks, row.key});
    if (size == nullptr && !field.present()) space.limit(row.name, feature.labels.front());
    if (field["only"].present()) space.limit(row.name, field["only"].text());
    if (field["needs"].present()) space.require(row.name, field["needs"].text());
  }
  const bool config_is_drawn = space.find("optimizer").has_value();
  for (const std::string& name : named.keys()) {
    const Field field = named[name].object();
    const bool is_ours = find_row(name) != nullptr;
    if (!is_ours && !field["values"].present())
      field.refuse(R"(is none of lockstep's own, so it must have "key" and "values")");
    if (is_ours && field["values"].present() && (!is_size(name) || find_size(name)->values.empty()))
      field.refuse(R"(takes no "values"; narrow it with "only", or give its key to a feature of your own)");
    if (is_ours || !config_is_drawn) continue;
    space.define({keep(name), fuzz::Part::kConfig, keep(field["values"].text()),
                  keep(name_in(field["key"], R"(\w+(\.\w+)*)", "a dotted key of the config")),
                  keep(field["needs"].present() ? field["needs"].text() : "")});
  }
}

}  // namespace lockstep::properties::subjects
