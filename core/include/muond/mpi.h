#pragma once

#include <chrono>
#include <memory>

#include "muond/communicator.h"

namespace muond {

// In the target muond::mpi. Collective. Joins the ranks that mpirun started, for tensors on the
// CPU. A call fails once it has made no progress for `timeout`.
//
// It starts MPI, unless the program has, and then its destructor ends MPI. That is collective, and
// is skipped during stack unwinding: a rank that fails must exit without waiting for the others,
// which makes mpirun end them. If it has started MPI, a thread of its own calls MPI while a
// numbered exchange is open, so the program must make no MPI call of its own then.
[[nodiscard]] std::unique_ptr<Communicator> join_mpi_world(std::chrono::duration<double> timeout);

}  // namespace muond
