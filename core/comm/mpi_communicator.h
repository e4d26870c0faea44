#pragma once

#include <chrono>
#include <memory>

#include "core/comm/communicator.h"

namespace muond {

// Joins the ranks that mpirun started, for tensors on the CPU. Call it once per process. A call
// fails once it has made no progress for `timeout`.
//
// Destroying it is collective, except during stack unwinding: a rank that fails must exit without
// waiting for the others, which makes mpirun end them.
[[nodiscard]] std::unique_ptr<Communicator> join_mpi_world(std::chrono::duration<double> timeout);

}  // namespace muond
