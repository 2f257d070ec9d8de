// Bugs in loading and exporting checkpoints.
#include <algorithm>

#include "properties/bugs/interposer.h"
#include "properties/bugs/plants.h"

namespace lockstep::properties::plants {
namespace {

using namespace engine;

template <typename Reader>
std::unique_ptr<Checkpoint> open_as(const std::filesystem::path& folder) {
  return std::make_unique<Reader>(folder);
}

class MergedInTextOrder final : public Checkpoint {
 public:
  using Checkpoint::Checkpoint;

  Tensor read(std::string_view kind, const std::string& name, int64_t begin, int64_t end) const override {
    const SavedTensor& tensor = manifest().tensors.at(name);
    std::map<std::string, SavedTensor::Piece> by_text;
    for (int64_t next = 0; next < element_count(tensor.shape);) {
      const SavedTensor::Piece piece = tensor.piece_at(next);
      by_text.emplace(std::to_string(piece.rank), piece);
      next = piece.end;
    }
    std::vector<double> merged;
    for (const auto& [text, piece] : by_text) {
      const std::vector<double> values = Checkpoint::read(kind, name, piece.begin, piece.end).values();
      merged.insert(merged.end(), values.begin(), values.end());
    }
    return Tensor::from(std::span(merged).subspan(begin, end - begin), {end - begin});
  }
};

// The placeholders all have one address, under which the last of them is found.
class TiedByAddress final : public Checkpoint {
 public:
  using Checkpoint::Checkpoint;

  Tensor read(std::string_view kind, const std::string& name, int64_t begin, int64_t end) const override {
    if (name != "model.embed_tokens.weight" || manifest().tensors.contains("lm_head.weight"))
      return Checkpoint::read(kind, name, begin, end);
    const auto& [last, tensor] = *manifest().tensors.find("model.norm.weight");
    const std::vector<double> other =
        Checkpoint::read(tensor.kinds.front(), last, 0, element_count(tensor.shape)).values();
    std::vector<double> values;
    for (int64_t i = begin; i < end; ++i) values.push_back(other[i % std::ssize(other)]);
    return Tensor::from(values, {end - begin});
  }
};

// Until the first update, the weights that stay whole on each rank are those from before the load.
class StaleCopy final : public Interposer {
 public:
  explicit StaleCopy(const Seat& seat) : Interposer(seat), stale_(own_) {
    stale_.load(seat.job->weights, /*keeps_digits=*/false);
    stale_.publish();
    own_.scheduler.synchronize_all();
    const auto& blocks = table_.blocks();
    const auto first =
        std::find_if(blocks.begin(), blocks.end(), [](const Block& block) { return block.resident; });
    if (first != blocks.end()) stale_buffer_ = stale_.block(narrow<int>(first - blocks.begin())).buffer;
  }

  void launch(Stream stream, Kernel kernel) override {
    updated_ |= gradient_scale_of(kernel) != nullptr;
    const auto* refresh = std::get_if<CopySegments>(&kernel);
    if (updated_ || refresh == nullptr || !lies_in(refresh->to, "weights"))
      return pass(stream, std::move(kernel));
    for (const Segment& segment : refresh->segments) {
      const Span to = refresh->to.slice(segment.to, segment.count);
      Span from = to;
      from.buffer = stale_buffer_;
      pass(stream, Copy{from, to});
    }
  }

 private:
  WeightStore stale_;
  int32_t stale_buffer_ = -1;
  bool updated_ = false;
};

void keep_stale_copy(const Seat& seat, const RankMain& rank_main) {
  if (seat.job->checkpoint == nullptr) return rank_main(seat.device, seat.communicator);
  run_behind<StaleCopy>(seat, rank_main);
}

bool in_stage_3(const Recipe& /*recipe*/, const Plan& plan) { return plan.stage == 3; }

}  // namespace

const Plant kMergedInTextOrder = {.applies = [](const Recipe&, const Plan&) { return true; },
                                  .open_to_resume = open_as<MergedInTextOrder>};
const Plant kTiedByAddress = {.applies = in_stage_3, .open_to_export = open_as<TiedByAddress>};
const Plant kStaleCopy = {in_stage_3, keep_stale_copy};

}  // namespace lockstep::properties::plants
