#include "worker/train/failures.h"

#include <c10/util/Exception.h>

#include <filesystem>

#include "common/memory_advice.h"

namespace muond {
namespace {

bool is_out_of_gpu_memory(const std::exception& error) {
  constexpr int kCudaErrorMemoryAllocation = 2;
  const auto* from_cuda = dynamic_cast<const c10::AcceleratorError*>(&error);
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         (from_cuda != nullptr && from_cuda->get_error_code() == kCudaErrorMemoryAllocation);
}

}  // namespace

v1::Failure describe_exception(const std::exception& error, const v1::Job* job) {
  if (const auto* own = dynamic_cast<const Error*>(&error)) return failure_of(*own);
  if (dynamic_cast<const std::filesystem::filesystem_error*>(&error) != nullptr)
    return failure_of(Error(ErrorKind::kStorage, error.what()));
  const auto* torch = dynamic_cast<const c10::Error*>(&error);
  const std::string message = torch != nullptr ? torch->what_without_backtrace() : error.what();
  // Any other error of a library may pass.
  if (job == nullptr || !is_out_of_gpu_memory(error)) return failure(message, /*retry=*/true);
  return failure_of(
      Error(ErrorKind::kOutOfMemory, "the GPU ran out of memory, as it would again; " +
                                         gpu_memory_advice(*job) + ". PyTorch says: " + message));
}

}  // namespace muond
