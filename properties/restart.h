// A case's restart: the save that ends its first leg, and what must survive until its second.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "oracles/report.h"
#include "properties/resumption.h"

namespace lockstep::properties {

// In a job of real processes, all make the same calls.
class Restarter {
 public:
  // Makes a temporary folder for the checkpoint.
  Restarter(const Run& run, const Runner& runner);
  ~Restarter();
  Restarter(const Restarter&) = delete;
  Restarter& operator=(const Restarter&) = delete;

  // False if some rank cannot see that folder.
  bool is_possible() const { return shared_; }

  // These lack only `on_record`. Both validate after each step, which must disturb nothing.
  engine::Job first_leg();
  const Run& resume();
  engine::Job second_leg();

  // On rank 0, with the state after the first leg. The checkpoint's export must have those weights.
  std::vector<oracles::Finding> check_export(const MemorySnapshot& saved) const;
  // And the second leg must start from that state, bit for bit.
  std::vector<oracles::Finding> check_state(const MemorySnapshot& saved,
                                            const MemorySnapshot& restored) const;
  // The first leg validated on the samples of the step that has this loss.
  std::vector<oracles::Finding> check_validation(double first_resumed_loss) const;

 private:
  engine::Validation validation();
  oracles::Finding finding(std::string quantity, std::string parameter, std::string explanation) const;

  const Run& run_;
  const Runner& runner_;
  const Restart& restart_;
  Manifests manifests_;
  engine::SaveTarget target_;
  std::filesystem::path folder_;
  bool owns_folder_ = false;
  bool shared_ = true;
  double validation_loss_ = 0;
  std::optional<Run> resumed_;
};

}  // namespace lockstep::properties
