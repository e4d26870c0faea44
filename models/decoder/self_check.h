#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

namespace muond::ops {

struct SelfCheck {
  // How many results were compared.
  int count = 0;
  // Such as "swiglu in BFloat16".
  std::vector<std::string> failed;
};

// Holds each fused operator, its gradients and the symmetric product against plain ATen in FP64. A
// result fails if it is further off than a few roundings to its type.
[[nodiscard]] SelfCheck check_kernels(c10::Device device);

}  // namespace muond::ops
