#include "core/base/error.h"
#include "core/kernels/kernels.h"

namespace muond {

const Kernels& cuda_kernels() {
  throw Error(ErrorKind::kInvalid, "this build has no CUDA; build with `./dev build --cuda`");
}

}  // namespace muond
