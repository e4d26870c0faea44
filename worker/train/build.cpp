#include "worker/train/build.h"

#include <fmt/format.h>
#include <torch/headeronly/version.h>

#include "build_stamp.h"
#include "core/kernels/cuda_part.h"

namespace muond {

std::string describe_build(bool with_cuda) {
  return fmt::format("muond {} ({}), LibTorch {}, GCC {}.{}{}", MUOND_VERSION, kBuildStamp,
                     TORCH_VERSION, __GNUC__, __GNUC_MINOR__,
                     with_cuda ? ", " + cuda_part().libraries() : "");
}

}  // namespace muond
