#include "engine/train/evaluator.h"

namespace lockstep::engine {

Evaluator::Evaluator(Rank& rank)
    : rank_(rank),
      weights_(rank),
      transformer_(rank, weights_, nullptr),
      batches_(rank, 0),
      last_logits_(rank.scheduler.allocate("loss workspace", rank.wide(),
                                           rank.setup.plan.micro_batch_size * rank.setup.model.vocab_size)) {}

void Evaluator::load(const WeightSource& source) {
  transformer_.upload_tables();
  weights_.load(source, /*keeps_digits=*/false);
  weights_.publish();
}

StepResult Evaluator::step(int64_t step, const SampleSource& samples, Recording* recording) {
  Scheduler& scheduler = rank_.scheduler;
  const int64_t vocabulary = rank_.setup.model.vocab_size;
  std::vector<MicroBatch> batches = batches_.upload(rank_.setup.samples_of(step), samples, recording);
  for (int64_t index = 0; index < std::ssize(batches); ++index) {
    MicroBatch& batch = batches[index];
    if (recording != nullptr) {
      batch.last_logits = last_logits_.first(batch.layout.samples * vocabulary);
      scheduler.compute(Zero{batch.last_logits});
    }
    transformer_.run(batch);
    batches_.count(index, batch, transformer_.assignments(), recording);
    if (recording == nullptr) continue;
    scheduler.communicate(AllReduce{batch.last_logits, rank_.sequence_team()});
    if (!batches_.leads()) continue;
    const Tensor logits(rank_.wide(), {batch.layout.samples, vocabulary});
    scheduler.compute(Download{batch.last_logits, logits});
    recording->add(keys::last_logits(index), logits);
  }
  return batches_.finish(batches, {}, recording);
}

}  // namespace lockstep::engine
