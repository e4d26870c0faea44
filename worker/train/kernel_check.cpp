#include "worker/train/kernel_check.h"

#include <c10/util/accumulate.h>

#include "core/base/fail.h"
#include "core/base/wording.h"
#include "core/kernels/cuda_part.h"
#include "core/kernels/kernels.h"
#include "models/decoder/self_check.h"
#include "worker/job/job_workload.h"

namespace muond {

void check_fused_kernels(const v1::Job& job, const Workload& workload, at::Device device,
                         const v1::Environment& now, const v1::Environment* saved,
                         Communicator& host) {
  if (now.kernels() != "fused" ||
      (saved != nullptr && saved->kernels() == now.kernels() &&
       saved->processor() == now.processor() && saved->build() == now.build()))
    return;
  agree(host, [&] {
    ops::SelfCheck check{device};
    workload.check_kernels(check, weight_type_of(job));
    const auto is_large = [](const ParameterSpec& spec) {
      return c10::multiply_integers(spec.shape) >=
             GpuMatmul::kShortestTriangle * GpuMatmul::kShortestTriangle;
    };
    if (job.training().has_muon() && std::ranges::any_of(workload.parameters(), is_large)) {
      const std::string& precision = job.training().muon().ns_precision();
      if (precision != "fp32" && precision != "bf16") check.check_symmetric_matmul(at::kHalf);
      if (precision == "bf16" || precision == "reference")
        check.check_symmetric_matmul(at::kBFloat16);
      if (precision == "fp32" || precision == "reference") check.check_symmetric_matmul(at::kFloat);
    }
    if (check.failed.empty()) return "";
    fail(ErrorKind::kRefused,
         "on this {}, muond's fused kernels and plain PyTorch differ in {}; go on with `--set "
         "training.kernels=plain`",
         kernels_for(device).processor(), first_few(check.failed, 3));
  });
}

}  // namespace muond
