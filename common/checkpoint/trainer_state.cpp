#include "common/checkpoint/trainer_state.h"

#include "common/checkpoint/saved.h"
#include "common/field.h"
#include "common/json.h"

namespace lockstep::checkpoint {

std::optional<TrainerState> read_trainer_state(const std::filesystem::path& folder,
                                               const std::string& monitor) {
  const std::string origin = folder / "trainer_state.json";
  std::error_code closed;
  if (!std::filesystem::is_regular_file(origin, closed)) return {};
  const Json::Value json = read_json_file(origin);
  const Field root = Field(json, origin).object();
  TrainerState state;
  if (root["epoch"].present())
    state.epoch = static_cast<int64_t>(root["epoch"].number({.low = 0, .high = 1e15}));
  if (root["best_model_checkpoint"].present()) state.best_checkpoint = root["best_model_checkpoint"].text();
  const std::vector<Field> history = root["log_history"].items();
  if (history.empty()) return state;
  state.first_step = history[0]["step"].integer_or(-1);
  state.first_log = to_json_text(history[0].json(), /*indented=*/false);
  const int64_t step = root["global_step"].integer_or(-1);
  // Like transformers, takes "accuracy" for "eval_accuracy".
  for (const std::string& key : {monitor, "eval_" + monitor}) {
    for (auto entry = history.rbegin(); entry != history.rend() && !state.value; ++entry) {
      if ((*entry)["step"].integer_or(-2) == step) state.value = metric_from_json((*entry)[key].json());
    }
  }
  return state;
}

}  // namespace lockstep::checkpoint
