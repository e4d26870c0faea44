#include "worker/train/peak_rate.h"

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>

#include <array>

#include "core/kernels/device_timer.h"
#include "core/kernels/kernels.h"

namespace muond {
namespace {

// From NVIDIA's data sheets, in TFLOP/s: BF16 without sparsity, and FP32 without TF32.
struct DataSheet {
  std::string_view name;
  double bf16;
  double fp32;
};

// The first whose name is part of the GPU's counts.
constexpr std::array<DataSheet, 7> kGpus{{{"H100 PCIe", 756, 51},
                                          {"H100 NVL", 835, 60},
                                          {"H200 NVL", 835, 60},
                                          {"H100", 989, 67},
                                          {"H200", 989, 67},
                                          {"A100", 312, 19.5},
                                          {"L40S", 362, 91.6}}};

// The best of a few square matmuls, in milliseconds.
double time_matmul(const Kernels& kernels, const at::TensorOptions& options, std::int64_t side) {
  constexpr int kTries = 6;
  const at::Tensor x = at::ones({1, side, side}, options);
  const at::Tensor out = x.clone();
  DeviceTimer timer(options.device(), "peak");
  double least_ms = HUGE_VAL;
  for (int i = 0; i < kTries; ++i) {
    timer.reset();
    timer.time([&] { kernels.multiply({out, x, x}); });
    least_ms = std::min(least_ms, timer.milliseconds());
  }
  return least_ms;
}

// A GPU reaches its rate only on a matmul that keeps it busy for a millisecond or so.
double measure(const Kernels& kernels, const at::TensorOptions& options) {
  constexpr std::int64_t kLargestSide = 4096;
  const bool on_cpu = options.device().is_cpu();
  auto side =
      static_cast<std::int64_t>(on_cpu ? 384 * std::round(std::cbrt(at::get_num_threads())) : 512);
  double ms = time_matmul(kernels, options, side);
  while (!on_cpu && ms < 1 && side < kLargestSide) ms = time_matmul(kernels, options, side *= 2);
  return 2 * std::pow(side, 3) / ms * 1000;
}

}  // namespace

double peak_flops(const v1::Job& job, c10::Device device) {
  if (job.resources().has_peak_tflops()) return job.resources().peak_tflops() * 1e12;
  const bool is_bf16 = job.training().precision() == "bf16";
  const Kernels& kernels = kernels_for(device);
  for (const std::string name = kernels.processor(); const DataSheet& gpu : kGpus) {
    // A slice of a GPU carries the whole one's name.
    if (name.find(gpu.name) != std::string::npos && name.find("MIG") == std::string::npos)
      return (is_bf16 ? gpu.bf16 : gpu.fp32) * 1e12;
  }
  return measure(kernels, at::device(device).dtype(is_bf16 ? at::kBFloat16 : at::kFloat));
}

}  // namespace muond
