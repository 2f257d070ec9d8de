// Bugs in which Muon does not orthogonalise the whole averaged matrix.
#include "engine/train/gradient_store.h"
#include "engine/train/newton_schulz.h"
#include "properties/bugs/interposer.h"
#include "properties/bugs/plants.h"

namespace lockstep::properties::plants {
namespace {

using namespace engine;

// After a reduce-scatter, a bucket holds the sum in the rank's own part and the local gradient elsewhere.
// Each owner of a straddling matrix orthogonalises that mixture, with a momentum of its own, and keeps its
// slice.
class PartlyReducedMatrix final : public Interposer {
 public:
  explicit PartlyReducedMatrix(const Seat& seat) : Interposer(seat) {
    const int group = asked_.muon_group().value();
    std::vector<int64_t> offsets(table_.tensors().size(), -1);
    std::vector<MatrixStack> stacks;
    int64_t count = 0;
    for (const int tensor : table_.groups()[group]) {
      const int64_t whole = table_.tensors()[tensor].count;
      const int64_t owned = table_.owned(tensor, rank()).size();
      if (owned == 0 || owned == whole) continue;
      straddlers_.push_back({tensor, {count, count + whole}});
      stacks.emplace_back(table_.tensors()[tensor].spec.shape);
      offsets[tensor] = std::exchange(count, count + whole);
    }
    for (const Bucket& bucket : gradient_buckets(table_, plan_, 0)) {
      PlannedCopy& copy = from_buckets_.emplace_back();
      for (const Passage& passage : bucket.passages) {
        if (offsets[passage.tensor] < 0) continue;
        copy.add(passage.wire_offset, offsets[passage.tensor] + passage.range.begin, passage.range.size());
      }
    }
    mixture_ = scratch(own_.wide(), count);
    momentum_ = scratch(own_.types.state, count);
    own_.scheduler.compute(Zero{mixture_});
    own_.scheduler.compute(Zero{momentum_});
    newton_schulz_.emplace(own_.scheduler, asked_.groups[group], stacks);
  }

  void launch(Stream stream, Collective collective) override {
    const std::optional<Span> bucket = gradient_bucket_of(collective);
    pass(stream, std::move(collective));
    if (!bucket) return;
    const auto [round, index] = std::lldiv(reductions_++, std::ssize(from_buckets_));
    const bool accumulate = plan_.stage == 2 && round % plan_.micro_batches > 0;
    pass(stream, from_buckets_[index].between(*bucket, mixture_, accumulate));
  }

  void launch(Stream stream, Kernel kernel) override {
    if (const auto* momentum = std::get_if<MuonMomentum>(&kernel)) {
      // Buckets hold each rank's share of the mean, and a local gradient is that times the rank count.
      pass(stream, Copy{mixture_, mixture_, static_cast<double>(size())});
      for (const Straddler& matrix : straddlers_)
        pass(stream, Copy{owned_gradient(matrix.tensor), own_slice(matrix)});
      pass(stream, MuonMomentum{mixture_, momentum_, momentum->settings});
    } else if (std::holds_alternative<Descend>(kernel)) {
      for (const Straddler& matrix : straddlers_) {
        newton_schulz_.value().run(slice(mixture_, matrix.place),
                                   MatrixStack(table_.tensors()[matrix.tensor].spec.shape));
        pass(stream, Copy{own_slice(matrix), owned_gradient(matrix.tensor)});
      }
      pass(stream, Zero{mixture_});  // No bucket overwrites an unused matrix.
    }
    pass(stream, std::move(kernel));
  }

 private:
  struct Straddler {
    int tensor;
    Interval place;  // In the mixture.
  };

  Span own_slice(const Straddler& matrix) const {
    return slice(slice(mixture_, matrix.place), table_.owned(matrix.tensor, rank()));
  }

  std::vector<Straddler> straddlers_;
  std::vector<PlannedCopy> from_buckets_;
  Span mixture_;
  Span momentum_;
  std::optional<NewtonSchulz> newton_schulz_;
  int64_t reductions_ = 0;
};

// The optimizer descends along what it is handed, and nobody has orthogonalised that.
class MuonIsSgd final : public Interposer {
 public:
  using Interposer::Interposer;

  void launch(Stream stream, Kernel kernel) override {
    if (const auto* momentum = std::get_if<MuonMomentum>(&kernel)) {
      if (raw_.empty()) raw_ = scratch(own_.wide(), momentum->gradient.count);
      pass(stream, Copy{Span(momentum->gradient), raw_, momentum->settings.gradient_scale});
      return;
    }
    if (auto* descend = std::get_if<Descend>(&kernel)) descend->direction = raw_;
    pass(stream, std::move(kernel));
  }

 private:
  Span raw_;
};

// A sharded parameter is stored flat, so none looks like a matrix, and all go to the auxiliary AdamW.
void give_matrices_to_adamw(Recipe& recipe) {
  ParameterGroup& muon = recipe.groups[recipe.muon_group().value()];
  ParameterGroup auxiliary = recipe.groups.back();
  auxiliary.optimizer = Optimizer::kAdamW;
  auxiliary.parameters = std::move(muon.parameters);
  muon = std::move(auxiliary);
}

}  // namespace

// Experts that are placed apart have buckets of their own, which the wrapper does not follow.
const Plant kPartlyReducedMatrix = {[](const Recipe& recipe, const Plan& plan) {
                                      return recipe.muon_group() && (plan.stage == 1 || plan.stage == 2) &&
                                             plan.reduce_scatter && plan.ranks > 1 &&
                                             plan.expert_parallel_size * plan.weight_parallel_size == 1;
                                    },
                                    run_behind<PartlyReducedMatrix>};

const Plant kMuonOffWhenSharded = {
    [](const Recipe& recipe, const Plan& plan) { return recipe.muon_group() && plan.stage == 3; }, nullptr,
    give_matrices_to_adamw};

const Plant kMuonIsSgd = {
    [](const Recipe& recipe, const Plan& plan) { return recipe.muon_group() && plan.stage == 0; },
    run_behind<MuonIsSgd>};

}  // namespace lockstep::properties::plants
