#pragma once

#include <chrono>
#include <memory>

#include "core/comm/communicator.h"

namespace muond {

// The calls of muond/mpi.h and muond/nccl.h, for a program that has not linked their libraries.
// Each loads its library, and throws kRefused if the host lacks what that needs.

// $MUOND_LIBMPI may name the libmpi to use.
[[nodiscard]] std::unique_ptr<Communicator> load_and_join_mpi(
    std::chrono::duration<double> timeout);
[[nodiscard]] std::unique_ptr<Communicator> load_and_join_nccl(
    Communicator& host, at::Device device, std::chrono::duration<double> timeout);

}  // namespace muond
