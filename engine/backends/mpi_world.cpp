#include "engine/backends/mpi_world.h"

#include <mpi.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "common/error.h"

namespace lockstep::engine {

std::optional<int> launched_rank() {
  // SLURM_PROCID is left out: it is also set in a batch script itself, which is no rank.
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return std::nullopt;
}

std::string mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length));
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw InternalError(std::string("MPI failed: ") + text.data());
}

MpiWorld::MpiWorld() : joined_(launched_rank().has_value()) {
  if (!joined_) return;
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
  if (provided < MPI_THREAD_SERIALIZED) {
    throw UnavailableError(
        "this MPI cannot be called from a second thread; use one with MPI_THREAD_SERIALIZED");
  }
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank_));
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size_));
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
  check_mpi(MPI_Comm_size(machine, &local_size_));
  check_mpi(MPI_Comm_rank(machine, &local_rank_));
  check_mpi(MPI_Comm_free(&machine));
}

std::optional<int> MpiWorld::first_rank_where(bool condition) const {
  int first = condition ? rank_ : size_;
  if (joined_) check_mpi(MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD));
  return first < size_ ? std::optional(first) : std::nullopt;
}

std::string MpiWorld::from_root(std::string text) const {
  if (!joined_) return text;
  int length = narrow<int>(text.size());
  check_mpi(MPI_Bcast(&length, 1, MPI_INT, 0, MPI_COMM_WORLD));
  text.resize(length);
  check_mpi(MPI_Bcast(text.data(), length, MPI_CHAR, 0, MPI_COMM_WORLD));
  return text;
}

void MpiWorld::finish() const {
  if (joined_) check_mpi(MPI_Finalize());
}

void MpiWorld::abort(int exit_code) {
  std::fflush(nullptr);
  MPI_Abort(MPI_COMM_WORLD, exit_code);
  std::_Exit(exit_code);
}

}  // namespace lockstep::engine
