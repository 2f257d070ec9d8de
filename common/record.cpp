#include "common/record.h"

#include <fmt/core.h>

namespace lockstep {

const ElementSample* RunHeader::sample_of(std::string_view name) const {
  const auto found = sampled.find(name);
  return found == sampled.end() ? nullptr : &found->second;
}

std::optional<Tensor> Snapshot::stored_weight(std::string_view name) const {
  return find(0, keys::weight(name));
}

std::optional<Tensor> MemorySnapshot::find(int rank, const std::string& key) const {
  const auto found = tensors(rank).find(key);
  if (found == tensors(rank).end()) return std::nullopt;
  return found->second;
}

std::string MemorySnapshot::origin(int rank) const { return fmt::format("the record of rank {}", rank); }

namespace keys {
namespace {

// For the keys that there are thousands of in a step, which formatting would slow.
std::string join(std::initializer_list<std::string_view> parts) {
  size_t size = 0;
  for (const std::string_view part : parts) size += part.size();
  std::string key;
  key.reserve(size);
  for (const std::string_view part : parts) key += part;
  return key;
}

}  // namespace

std::string weight(std::string_view name) { return join({"weight/", name}); }
std::string master(std::string_view name) { return join({"master/", name}); }
std::string state(std::string_view kind, std::string_view name) { return join({"state/", kind, "/", name}); }
std::string grad(int64_t micro_batch, std::string_view name) {
  return join({"grad/", std::to_string(micro_batch), "/", name});
}
std::string reduced_grad(std::string_view name) { return join({"reduced_grad/", name}); }
std::string loss_weight(int64_t micro_batch) { return fmt::format("loss_weight/{}", micro_batch); }
std::string loss(int64_t micro_batch) { return fmt::format("loss/{}", micro_batch); }
std::string input_ids(int64_t micro_batch) { return fmt::format("input_ids/{}", micro_batch); }
std::string labels(int64_t micro_batch) { return fmt::format("labels/{}", micro_batch); }
std::string attention_mask(int64_t micro_batch) { return fmt::format("attention_mask/{}", micro_batch); }
std::string position_ids(int64_t micro_batch) { return fmt::format("position_ids/{}", micro_batch); }
std::string document_ids(int64_t micro_batch) { return fmt::format("document_ids/{}", micro_batch); }
std::string expert_choices(int64_t micro_batch, int64_t layer) {
  return fmt::format("expert_choices/{}/{}", micro_batch, layer);
}
std::string expert_drops(int64_t micro_batch, int64_t layer) {
  return fmt::format("expert_drops/{}/{}", micro_batch, layer);
}
std::string zenflow_columns(std::string_view name) { return fmt::format("zenflow_columns/{}", name); }
std::string last_logits(int64_t micro_batch) { return fmt::format("last_logits/{}", micro_batch); }

}  // namespace keys
}  // namespace lockstep
