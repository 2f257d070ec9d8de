// This process's place in an MPI job. It hides MPI's headers from everything but the communicator.
#pragma once

#include <optional>
#include <string>

namespace lockstep::engine {

// This process's rank if mpirun or srun started it, read from the environment.
std::optional<int> launched_rank();

// "Open MPI v4.1.4"
std::string mpi_library();

// Joins the job that started this process. A process that no launcher started is a world of one, and never
// calls MPI.
class MpiWorld {
 public:
  MpiWorld();
  MpiWorld(const MpiWorld&) = delete;
  MpiWorld& operator=(const MpiWorld&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  int ranks_on_this_machine() const { return local_size_; }
  int rank_on_this_machine() const { return local_rank_; }

  // The lowest rank that passed true, if any did. All ranks call it.
  std::optional<int> first_rank_where(bool condition) const;
  // What rank 0 passed. All ranks call it.
  std::string from_root(std::string text) const;

  // One of these ends a rank's part in the job: the first when all ranks do, the second when it must end
  // alone.
  void finish() const;
  [[noreturn]] static void abort(int exit_code);

 private:
  bool joined_ = false;
  int rank_ = 0;
  int size_ = 1;
  int local_size_ = 1;
  int local_rank_ = 0;
};

// Throws InternalError unless `status` is MPI's success.
void check_mpi(int status);

}  // namespace lockstep::engine
