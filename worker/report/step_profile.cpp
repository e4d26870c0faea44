#include "worker/report/step_profile.h"

#include <torch/csrc/autograd/profiler_kineto.h>

namespace muond {

std::optional<std::string> profile_step(c10::Device device, const fs::path& file,
                                        const std::function<void()>& step) {
  namespace profiler = torch::autograd::profiler;
  using torch::profiler::impl::ActivityType;
  const torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO,
                                                     /*report_input_shapes=*/true);
  std::set activities{ActivityType::CPU};
  if (device.is_cuda()) activities.insert(ActivityType::CUDA);
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  step();
  const auto result = profiler::disableProfiler();
  try {
    make_directories(file.parent_path());
    fs::remove(file);
    result->save(file);
    // The profiler only logs its failures.
    if (!fs::exists(file)) return "the profiler could not write " + file.string();
  } catch (const std::exception& error) {
    return error.what();
  }
  return std::nullopt;
}

}  // namespace muond
