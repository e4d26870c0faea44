#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

namespace muond::ops {

// Holds fused operators and their gradients against plain PyTorch in FP64, on one device. A result
// fails if it is further off than a few roundings to its type, or if its operator throws.
struct SelfCheck {
  // The decoder's operators that a model uses.
  struct Needs {
    std::int64_t head_dim = 64;
    bool has_parts = true;
    bool has_windows = true;
    bool has_experts = true;
  };

  void check_decoder(at::ScalarType type, const Needs& needs);
  // Newton-Schulz's matmul of one triangle.
  void check_symmetric_matmul(at::ScalarType type);

  c10::Device device;
  // How many results were compared.
  int count = 0;
  // Such as "SwiGLU in BFloat16".
  std::vector<std::string> failed;
};

}  // namespace muond::ops
