#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <map>
#include <string>

#include "tests/simulated_gpu/timeline.h"

// Operators that the CPU lacks, or runs under other rules than CUDA. A stand-in refuses what
// PyTorch's CUDA kernel refuses, and computes in FP32 with the CPU's operators.
namespace simulated_gpu {

// One call's arguments, whose tensors are CPU tensors on the device's memory.
class Call {
 public:
  Call(const c10::FunctionSchema& schema, const torch::jit::Stack& values, Stream stream)
      : schema_(schema), values_(values), stream_(stream) {}

  // None if the operator has no such argument.
  [[nodiscard]] c10::IValue operator[](const std::string& name) const {
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? values_[*index] : c10::IValue();
  }
  // Undefined for None.
  [[nodiscard]] at::Tensor tensor(const std::string& name) const {
    return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
  }
  [[nodiscard]] const std::string& name() const { return schema_.name(); }
  [[nodiscard]] Stream stream() const { return stream_; }

 private:
  const c10::FunctionSchema& schema_;
  const torch::jit::Stack& values_;
  Stream stream_;
};

// Returns the operator's results.
using StandIn = torch::jit::Stack (*)(const Call&);
// By name and overload, such as "addmm.out".
using StandIns = std::map<std::string, StandIn>;

[[nodiscard]] StandIns attention_stand_ins();
[[nodiscard]] StandIns matmul_stand_ins();
[[nodiscard]] StandIns layer_stand_ins();

// The type in which CUDA computes on a tensor of this one.
[[nodiscard]] inline at::Tensor widened(const at::Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

}  // namespace simulated_gpu
