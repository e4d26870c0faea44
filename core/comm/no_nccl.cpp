#include "core/base/error.h"
#include "core/comm/nccl_communicator.h"

namespace muond {

std::unique_ptr<Communicator> join_nccl_world(Communicator& /*host*/, at::Device /*device*/,
                                              std::chrono::duration<double> /*timeout*/) {
  throw Error(ErrorKind::kInvalid, "this build has no CUDA; build with `./dev build --cuda`");
}

}  // namespace muond
