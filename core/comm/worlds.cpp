#include "core/comm/worlds.h"

#include <cstdlib>

#include "core/base/parts.h"
#include "core/kernels/cuda_part.h"
#include "muond/mpi.h"
#include "muond/nccl.h"

namespace muond {
namespace {

template <typename Function>
Function* entry_of(const std::string& part, const std::string& advice) {
  return reinterpret_cast<Function* (*)()>(load_part(part, advice))();
}

}  // namespace

std::unique_ptr<Communicator> load_and_join_mpi(std::chrono::duration<double> timeout) {
  const std::string advice =
      "several ranks need Open MPI 4.1 or 5 on every host: install the package openmpi-bin "
      "(Debian, Ubuntu) or openmpi (Fedora, conda-forge)";
  if (const char* library = std::getenv("MUOND_LIBMPI")) load_library(library, advice);
  return entry_of<decltype(join_mpi_world)>("mpi", advice)(timeout);
}

std::unique_ptr<Communicator> load_and_join_nccl(Communicator& host, at::Device device,
                                                 std::chrono::duration<double> timeout) {
  std::ignore = cuda_part();
  return entry_of<decltype(join_nccl_world)>("nccl", "install a PyTorch that has NCCL")(
      host, device, timeout);
}

}  // namespace muond
