#include "worker/report/failures.h"

#include <c10/util/Exception.h>

#include <filesystem>

#include "common/formats/text_file.h"
#include "common/process/memory_advice.h"
#include "models/python/task_error.h"

namespace muond {
namespace {

bool is_out_of_gpu_memory(const std::exception& error) {
  constexpr int kCudaErrorMemoryAllocation = 2;
  const auto* from_cuda = dynamic_cast<const c10::AcceleratorError*>(&error);
  // CUDA, cuBLAS and NCCL allocate for themselves, and only their words tell of it.
  const std::string_view words = error.what();
  return words.find("CUBLAS_STATUS_ALLOC_FAILED") != std::string_view::npos ||
         ((words.starts_with("CUDA failed") || words.starts_with("NCCL failed")) &&
          words.find("out of memory") != std::string_view::npos) ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         (from_cuda != nullptr && from_cuda->get_error_code() == kCudaErrorMemoryAllocation);
}

}  // namespace

v1::Failure describe_exception(const std::exception& error, const v1::Job* job) {
  if (const auto* of_task = dynamic_cast<const TaskError*>(&error)) {
    v1::Failure found = failure_of(*of_task);
    found.set_traceback(as_utf8(of_task->traceback()));
    return found;
  }
  const bool is_out_of_memory = job != nullptr && is_out_of_gpu_memory(error);
  if (const auto* known = dynamic_cast<const Error*>(&error); known != nullptr && !is_out_of_memory)
    return failure_of(*known);
  if (const auto* of_files = dynamic_cast<const std::filesystem::filesystem_error*>(&error))
    return failure_of(Error(*of_files));
  const auto* torch = dynamic_cast<const c10::Error*>(&error);
  const std::string message = torch != nullptr ? torch->what_without_backtrace() : error.what();
  // Any other error of a library may pass.
  if (!is_out_of_memory) return failure(message, /*retry=*/true);
  return failure_of(
      Error(ErrorKind::kOutOfMemory, "the GPU ran out of memory, as it would again; " +
                                         gpu_memory_advice(*job) + ". The error was: " + message));
}

}  // namespace muond
