#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace muond {

// Whether a library under the worker would take another type, algorithm or kernel because of this
// entry of the environment. A rank drops such entries, so that the job alone decides its bits. This
// runs before the C++ library is initialized, and so allocates nothing.
[[nodiscard]] constexpr bool changes_arithmetic(std::string_view entry) {
  using namespace std::string_view_literals;
  constexpr std::array kPrefixes{
      // cuBLAS and cuDNN, and PyTorch's use of them.
      "CUBLAS"sv, "CUDNN_"sv, "NVIDIA_TF32_OVERRIDE="sv, "DISABLE_ADDMM_CUDA_LT="sv,
      "PYTORCH_TUNABLEOP_"sv, "TORCH_ALLOW_"sv, "TORCH_BLAS_"sv, "TORCH_CUBLAS"sv, "TORCH_CUDNN_"sv,
      "TORCH_LINALG_"sv,
      // The CPU's libraries.
      "DNNL_"sv, "ONEDNN_"sv, "MKLDNN_"sv, "TORCH_MKLDNN_"sv, "MKL_CBWR="sv,
      "MKL_DEBUG_CPU_TYPE="sv, "MKL_DOMAIN_NUM_THREADS="sv, "MKL_DYNAMIC="sv,
      "MKL_ENABLE_INSTRUCTIONS="sv, "MKL_NUM_STRIPES="sv, "OMP_DYNAMIC="sv, "OMP_THREAD_LIMIT="sv,
      "OPENBLAS_CORETYPE="sv,
      // Compilers.
      "TORCHINDUCTOR_"sv, "TORCHDYNAMO_"sv, "TORCH_COMPILE_DISABLE="sv,
      "TRITON_DEFAULT_FP_FUSION="sv, "TRITON_F32_DEFAULT="sv, "TRITON_INTERPRET="sv, "JAX_"sv,
      "XLA_FLAGS="sv};
  // Among those, the ones that only say where files and devices are, or what to log.
  constexpr std::array kHarmless{"CACHE"sv,   "COMPILE_THREADS"sv, "_DIR"sv,     "_HOME"sv,
                                 "_LOG"sv,    "_PATH"sv,           "_ROOT"sv,    "VERBOSE"sv,
                                 "VERSION"sv, "JAX_PLATFORM"sv,    "TRACEBACK"sv};
  const std::string_view name = entry.substr(0, entry.find('='));
  return std::ranges::any_of(kPrefixes, [&](auto prefix) { return entry.starts_with(prefix); }) &&
         std::ranges::none_of(kHarmless, [&](auto word) { return name.find(word) != name.npos; });
}

}  // namespace muond
