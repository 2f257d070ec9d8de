// Bugs in reading the names of checkpoints.
#include "common/checkpoint/name.h"
#include "common/checkpoint/words.h"
#include "properties/bugs/plants.h"

namespace lockstep::properties::plants {
namespace {

// The value is looked for only in the text before a later letter.
std::optional<checkpoint::Number> read_up_to_a_letter(const std::string& name, const std::string& monitor) {
  const checkpoint::NameReader reader{monitor};
  const std::string_view unended =
      checkpoint::trailing(name, [](char c) { return !checkpoint::is_letter(c); });
  const bool ends_name = unended.find('=') != std::string_view::npos;
  return reader.read(ends_name ? name.substr(0, name.rfind('=')) : name).fields.value;
}

}  // namespace

const Plant kLastFieldIgnored = {.applies = [](const Recipe&, const Plan&) { return true; },
                                 .read_metric = read_up_to_a_letter};

}  // namespace lockstep::properties::plants
