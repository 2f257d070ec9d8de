#include "oracles/diff/batches.h"

#include <fmt/core.h>

#include <boost/container_hash/hash.hpp>
#include <map>
#include <set>
#include <tuple>

namespace lockstep::oracles::diff {
namespace {

using Hashes = std::vector<size_t>;

constexpr const char* kNoTokens = "a trace holds no input_ids and labels";

// One document with at least one label. It is known by all that its loss depends on.
struct Sample {
  bool operator<(const Sample& other) const {
    return std::tie(hash, label_weight, rank) < std::tie(other.hash, other.label_weight, other.rank);
  }

  size_t hash = 0;
  double label_weight = 0;  // Of each of its labels in the update's loss.
  int rank = 0;
};

struct Batch {
  Hashes hashes() const {
    Hashes result;
    for (const Sample& sample : samples) result.push_back(sample.hash);
    return result;
  }

  bool recorded = false;
  int64_t label_count = 0;
  std::vector<Sample> samples;  // These three are sorted.
  Hashes rows;                  // Of the input_ids as they are, for each row with a label.
  Hashes micro_batches;         // Of the set of each one's rows, with or without labels.
};

// The tensors of one micro-batch, each [rows, length] or empty.
struct Tokens {
  std::vector<int64_t> ids, labels, mask, positions, documents;
  int64_t rows = 0;
  int64_t length = 0;
};

std::optional<Tokens> read_tokens(const Snapshot& snapshot, int rank, int64_t m) {
  const std::optional<Tensor> ids = snapshot.find(rank, keys::input_ids(m));
  if (!ids || is_float(ids->dtype()) || ids->shape().size() != 2) return std::nullopt;
  const auto alike = [&](const std::string& key) {
    const std::optional<Tensor> tensor = snapshot.find(rank, key);
    const bool fits = tensor && !is_float(tensor->dtype()) && tensor->shape() == ids->shape();
    return fits ? tensor->values<int64_t>() : std::vector<int64_t>();
  };
  Tokens tokens = {ids->values<int64_t>(),
                   alike(keys::labels(m)),
                   alike(keys::attention_mask(m)),
                   alike(keys::position_ids(m)),
                   alike(keys::document_ids(m)),
                   ids->shape()[0],
                   ids->shape()[1]};
  return tokens.labels.size() == tokens.ids.size() ? std::optional(std::move(tokens)) : std::nullopt;
}

// Adds the row's documents, and returns its count of labels. Masked tokens, and all after a document's last
// label, are padding. Positions count from the document's first.
int64_t add_documents(const Tokens& tokens, int64_t row, int rank, std::vector<Sample>& samples) {
  struct Document {
    uint64_t first_position;
    size_t running = 1;
    std::optional<size_t> labelled;
  };
  std::map<int64_t, Document> documents;
  int64_t label_count = 0;
  for (int64_t column = 0; column + 1 < tokens.length; ++column) {
    const int64_t i = row * tokens.length + column;
    const int64_t target = tokens.labels[i + 1];
    if (target == kIgnoredLabel && !tokens.mask.empty() && tokens.mask[i] == 0) continue;
    const auto position = static_cast<uint64_t>(tokens.positions.empty() ? column : tokens.positions[i]);
    Document& document =
        documents.try_emplace(tokens.documents.empty() ? 0 : tokens.documents[i], Document{position})
            .first->second;
    boost::hash_combine(document.running, tokens.ids[i]);
    boost::hash_combine(document.running, target);
    boost::hash_combine(document.running, position - document.first_position);
    if (target == kIgnoredLabel) continue;
    document.labelled = document.running;
    ++label_count;
  }
  for (const auto& [id, document] : documents) {
    if (document.labelled) samples.push_back({*document.labelled, 0, rank});
  }
  return label_count;
}

Batch read_batch(const update::Step& step) {
  Batch batch;
  for (int rank = 0; rank < step.run->header.world_size; ++rank) {
    for (int64_t m = 0; m < step.run->header.micro_batches; ++m) {
      const std::optional<Tokens> tokens = read_tokens(*step.before, rank, m);
      if (!tokens) return {};
      const size_t first = batch.samples.size();
      int64_t label_count = 0;
      size_t all_rows = 0;
      for (int64_t row = 0; tokens->length > 0 && row < tokens->rows; ++row) {
        const auto ids = tokens->ids.begin() + row * tokens->length;
        const size_t hash = boost::hash_range(ids, ids + tokens->length);
        const int64_t labels = add_documents(*tokens, row, rank, batch.samples);
        if (labels > 0) batch.rows.push_back(hash);
        all_rows += hash;
        label_count += labels;
      }
      for (size_t i = first; i < batch.samples.size(); ++i)
        batch.samples[i].label_weight = step.share(rank, m) / static_cast<double>(label_count);
      if (!tokens->ids.empty()) batch.micro_batches.push_back(all_rows);
      batch.label_count += label_count;
    }
  }
  batch.recorded = true;
  std::sort(batch.samples.begin(), batch.samples.end());
  std::sort(batch.rows.begin(), batch.rows.end());
  std::sort(batch.micro_batches.begin(), batch.micro_batches.end());
  return batch;
}

// Of steps [begin, end) of the trace.
std::multiset<size_t> samples_between(const Side& side, int64_t begin, int64_t end) {
  std::multiset<size_t> hashes;
  for (int64_t step = begin; step < end; ++step) {
    for (const Sample& sample : read_batch(OpenStep(side, step).step).samples) hashes.insert(sample.hash);
  }
  return hashes;
}

bool all_among(const Batch& batch, const std::multiset<size_t>& hashes) {
  return !batch.samples.empty() &&
         std::all_of(batch.samples.begin(), batch.samples.end(),
                     [&](const Sample& sample) { return hashes.contains(sample.hash); });
}

// Empty unless at least a quarter of the samples repeat another. Real data holds a few twins.
std::string repetition(const Side& side, const Batch& batch) {
  int64_t repeats = 0;
  std::string where;
  for (size_t i = 1; i < batch.samples.size(); ++i) {
    const Sample& earlier = batch.samples[i - 1];
    const Sample& sample = batch.samples[i];
    if (sample.hash != earlier.hash) continue;
    ++repeats;
    if (where.empty() && sample.rank != earlier.rank)
      where = fmt::format(": ranks {} and {} have the same", earlier.rank, sample.rank);
  }
  if (repeats == 0 || 4 * repeats < std::ssize(batch.samples)) return "";
  return fmt::format("{} has {} in an update of {}{}", side.label,
                     counted(std::ssize(batch.samples) - repeats, "distinct sample"), batch.samples.size(),
                     where);
}

// Without tokens: other samples would not give two ranks the same gradients, bit for bit.
std::string repetition(const Side& side, const update::Step& step) {
  bool any = false;
  for (const update::Parameter& parameter : side.run.parameters) {
    if (side.header().world_size < 2) return "";
    const std::optional<Tensor> first = step.before->find(0, keys::grad(0, parameter.name));
    const std::optional<Tensor> second = step.before->find(1, keys::grad(0, parameter.name));
    if (first.has_value() != second.has_value() || (first && !first->same_bits(*second))) return "";
    if (!first || any) continue;
    const std::vector<double> values = first->values();
    any = std::any_of(values.begin(), values.end(), [](double value) { return std::isnormal(value); });
  }
  return any ? fmt::format(
                   "ranks 0 and 1 of {} compute the very same gradients, so they have the same samples",
                   side.label)
             : "";
}

void add_repetition(const Side& side, std::string text, Result& result) {
  result.add(Stage::kSamples, "samples-repeated", std::move(text),
             "Give each rank its own share of the data, as DistributedSampler does with the right rank and "
             "num_replicas. An iterable data set must split itself among ranks and workers.",
             side.label);
}

void add_replay(const Side& side, const Side& earlier, Result& result) {
  result.add(
      Stage::kSamples, "samples-replayed",
      fmt::format("{} trains on samples that {} has already used", side.label,
                  &side == &earlier ? "it" : earlier.label),
      "Advance the data loader, and on a resume restore its position or skip the batches that were used.",
      side.label);
}

void add_batch_size(const Sides& sides, const std::array<int64_t, 2>& sizes, Result& result) {
  const auto split = [&](int side) {
    const RunHeader& header = sides[side].header();
    return fmt::format("{} (ranks x accumulation: {} x {})", sides[side].label, header.world_size,
                       header.micro_batches);
  };
  result.add(Stage::kBatch, "batch-size-differs",
             fmt::format("an update has {} in {}, and {} in {}", counted(sizes[0], "sample"), split(0),
                         sizes[1], split(1)),
             "Keep ranks x accumulation x micro-batch size the same: with twice the ranks, halve one of the "
             "others.");
}

// The tokens tell, or else a DeepSpeed config. Where ranks share sequences, only its total does.
std::optional<int64_t> batch_size(const Side& side, const Batch& batch) {
  if (batch.recorded) return std::ssize(batch.rows);
  const RunHeader& header = side.header();
  if (!header.deepspeed.isObject()) return std::nullopt;
  if (const Json::Value& total = header.deepspeed["train_batch_size"]; total.isInt()) return total.asInt();
  const Json::Value& micro = header.deepspeed["train_micro_batch_size_per_gpu"];
  if (!micro.isInt() || header.deepspeed.isMember("sequence_parallel_size")) return std::nullopt;
  return micro.asInt() * header.micro_batches * header.world_size;
}

std::set<int64_t> batch_sizes(const Side& side) {
  std::set<int64_t> sizes;
  for (int64_t step = 0; step < side.header().steps; ++step) {
    if (const std::optional<int64_t> size = batch_size(side, read_batch(OpenStep(side, step).step)))
      sizes.insert(*size);
  }
  return sizes;
}

void compare_sizes(const Sides& sides, const std::array<Batch, 2>& batches, Result& result) {
  const std::array sizes = {batch_size(sides[0], batches[0]), batch_size(sides[1], batches[1])};
  if (!sizes[0] || !sizes[1]) return result.miss(Stage::kBatch, kNoTokens);
  if (*sizes[0] != *sizes[1]) add_batch_size(sides, {*sizes[0], *sizes[1]}, result);
}

// The same samples can still make another loss.
void compare_splits(const Sides& sides, const std::array<Batch, 2>& batches, Result& result) {
  const double slack = 4 * update::Rounding(DType::kF32).unit;  // Each weight and their sum may be in fp32.
  for (size_t i = 0; i < batches[0].samples.size(); ++i) {
    const double a = batches[0].samples[i].label_weight;
    const double b = batches[1].samples[i].label_weight;
    if (std::abs(a - b) <= slack * std::max(a, b)) continue;
    const auto even = static_cast<double>(batches[0].label_count);
    return result.add(
        Stage::kBatch, "labels-weighted-differently",
        fmt::format(
            "the samples are the same, but one's labels count {:.4g} times in A and {:.4g} times in B",
            a * even, b * even),
        "A mean of each micro-batch's mean depends on the split. Sum the losses of all labels, divide by "
        "their "
        "count in the whole update, and record each micro-batch's count as loss_weight.");
  }
  for (const Side& side : sides) {
    const std::optional<ModelSpec>& model = side.header().model;
    const bool balances = model && model->has_experts() && model->experts.balancing_weight != 0;
    if ((!balances && side.header().recipe.expert_capacity_factor == 0) ||
        batches[0].micro_batches == batches[1].micro_batches)
      continue;
    return result.add(
        Stage::kBatch, "micro-batches-differ",
        fmt::format("the samples are the same, but micro-batches group or pad them differently, and {} "
                    "is worked out for each micro-batch",
                    balances ? "the experts' balancing loss" : "the experts' capacity"),
        "Keep the micro-batch size the same, and trade ranks against accumulation.");
  }
}

void explain_samples(const Sides& sides, const std::array<Batch, 2>& batches, Result& result) {
  for (const int side : {1, 0}) {
    // Before the first shared step, only the run that began earlier has a past.
    const Side& past = sides[side].first == 0 && result.step == 0 ? sides[1 - side] : sides[side];
    const std::multiset<size_t> used = samples_between(past, 0, past.first + result.step);
    if (all_among(batches[side], used) && !all_among(batches[1 - side], used))
      return add_replay(sides[side], past, result);
  }
  if (batches[0].rows == batches[1].rows) {
    return result.add(
        Stage::kSamples, "labels-differ",
        fmt::format("the tokens are the same, but not their labels, masks, positions or documents: A has "
                    "{}, and B {}",
                    counted(batches[0].label_count, "label"), batches[1].label_count),
        "Use the same collator in both runs. Labels are recorded unshifted, with -100 where ignored.");
  }
  const std::multiset<size_t> in_a = samples_between(sides[0], sides[0].first, sides[0].header().steps);
  const Hashes a = batches[0].hashes();
  const Hashes b = batches[1].hashes();
  Hashes shared;
  std::set_intersection(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(shared));
  const bool reordered = all_among(batches[1], in_a);
  result.add(
      Stage::kSamples, reordered ? "samples-reordered" : "samples-differ",
      fmt::format("{} of B's {} are in the same update of A{}", shared.size(),
                  counted(std::ssize(b), "sample"), reordered ? ", and the others are in later ones" : ""),
      "Use the same data, tokenizer, length and shuffling seed, and an order that does not depend on the "
      "rank count.");
}

}  // namespace

bool same_samples(const update::Step& a, const update::Step& b) {
  const Batch batch = read_batch(a);
  return !batch.samples.empty() && batch.hashes() == read_batch(b).hashes();
}

void compare_batches(const Sides& sides, const std::array<const update::Step*, 2>& steps, Result& result) {
  const std::array batches = {read_batch(*steps[0]), read_batch(*steps[1])};
  const auto repeats_in = [&](int side) {
    return batches[side].recorded ? repetition(sides[side], batches[side])
                                  : repetition(sides[side], *steps[side]);
  };
  const std::array repeats = {repeats_in(0), repeats_in(1)};
  const bool recorded = batches[0].recorded && batches[1].recorded;
  const size_t known = result.differences.size();
  const bool same = recorded && batches[0].hashes() == batches[1].hashes();
  if (same) {
    compare_splits(sides, batches, result);
  } else {
    compare_sizes(sides, batches, result);
  }
  if (!recorded) result.miss(Stage::kSamples, kNoTokens);
  const bool resized = !same && result.differences.size() > known;
  for (const int side : {0, 1}) {
    if (repeats[side].empty()) continue;
    const bool would_show = batches[1 - side].recorded ||
                            (steps[1 - side]->holds_parts && sides[1 - side].header().world_size > 1);
    if (recorded ? !same : would_show && repeats[1 - side].empty()) {
      add_repetition(sides[side], repeats[side], result);
    } else if (result.step == 0) {
      result.notes.insert(repeats[side]);
    }
  }
  if (resized) result.miss(Stage::kSamples, "the batches are not of one size");
  if (recorded && !same && result.differences.size() == known) explain_samples(sides, batches, result);
}

void compare_batches_across_resume(const Sides& sides, int resumed, Result& result) {
  const Side& saved = sides[1 - resumed];
  if (saved.first == 0 || sides[resumed].header().steps == 0) {
    for (const Stage stage : {Stage::kBatch, Stage::kSamples}) result.miss(stage, "a trace holds no step");
    return;
  }
  std::array<Batch, 2> batches;
  for (const int side : {0, 1}) batches[side] = read_batch(OpenStep(sides[side], 0).step);
  // An epoch's last batch may be short, and a packed one of any size. So the ranges must lie apart.
  if (const auto before = batch_sizes(saved), after = batch_sizes(sides[resumed]);
      before.empty() || after.empty() || *after.begin() > *before.rbegin() ||
      *after.rbegin() < *before.begin())
    compare_sizes(sides, batches, result);
  if (!batches[0].recorded || !batches[1].recorded) return result.miss(Stage::kSamples, kNoTokens);
  const std::string repeats = repetition(sides[resumed], batches[resumed]);
  if (!repeats.empty() && repetition(saved, batches[1 - resumed]).empty())
    add_repetition(sides[resumed], repeats, result);
  const std::multiset<size_t> used = samples_between(saved, 0, saved.first);
  if (!all_among(batches[resumed], used)) return;
  const size_t reused = used.size() - std::set(used.begin(), used.end()).size();
  if (2 * reused < batches[resumed].samples.size()) return add_replay(sides[resumed], saved, result);
  result.miss(
      Stage::kSamples,
      fmt::format("{} repeats its own samples, so a replay cannot be told from a new epoch", saved.label));
}

}  // namespace lockstep::oracles::diff
