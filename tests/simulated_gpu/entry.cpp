// What muond finds in place of libmuond_cuda.so. CMakeLists.txt renames that library's own entry.
#include "core/kernels/cuda_part.h"

extern "C" const muond::CudaPart* muond_real_cuda_entry();

namespace simulated_gpu {
namespace {

// The product's own part, but for the versions of libraries that are not there.
class Part final : public muond::CudaPart {
 public:
  [[nodiscard]] const muond::GpuLauncher& launcher() const override { return real_.launcher(); }
  [[nodiscard]] muond::GpuSurvey survey(int pytorchs_cuda) const override {
    return real_.survey(pytorchs_cuda);
  }
  [[nodiscard]] std::string libraries() const override { return "a GPU simulator, without CUDA"; }

 private:
  const muond::CudaPart& real_ = *muond_real_cuda_entry();
};

}  // namespace

extern "C" const muond::CudaPart* muond_cuda_entry() {
  static const Part part;
  return &part;
}

}  // namespace simulated_gpu
