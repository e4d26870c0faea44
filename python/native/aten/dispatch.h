#pragma once

#include <algorithm>
#include <array>

#include "python/native/aten/tensor.h"

namespace muond {

// The stable ABI hands back no exception. PyTorch prints it, and the call gives only a status.
inline void check_status(AOTITorchError status, const char* name) {
  if (status != TORCH_SUCCESS)
    throw std::runtime_error(join_words(name, " failed in muond's step; PyTorch has printed why"));
}

template <typename Argument>
[[nodiscard]] StableIValue boxed(const Argument& argument) {
  return torch::stable::detail::from(argument);
}
[[nodiscard]] inline StableIValue boxed(const at::Tensor& tensor) { return boxed(tensor.stable()); }
[[nodiscard]] inline StableIValue boxed(const std::vector<at::Tensor>& tensors) {
  std::vector<torch::stable::Tensor> all;
  all.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) all.push_back(tensor.stable());
  return boxed(all);
}

// Calls an operator that has one result. It takes every argument of its schema in PyTorch 2.11, in
// exactly that type: an `int` is an int64_t, and an optional one is a std::optional.
template <typename Result = torch::stable::Tensor, typename... Arguments>
Result dispatch(const char* name, const char* overload, const Arguments&... arguments) {
  std::array<StableIValue, std::max<std::size_t>(1, sizeof...(arguments))> stack{
      boxed(arguments)...};
  check_status(torch_call_dispatcher(name, overload, stack.data(), TORCH_FEATURE_VERSION), name);
  return torch::stable::detail::to<Result>(stack[0]);
}

}  // namespace muond
