// How tensors on the device are made, resized, copied and reached.
#include "tests/simulated_gpu/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/simulated_gpu/allocators.h"
#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"

namespace simulated_gpu {
namespace {

constexpr c10::DispatchKeySet kCudaKey(c10::DispatchKey::CUDA);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(size, &device_allocator(), kCudaKey, c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(size, strides, &device_allocator(), kCudaKey,
                                           c10::dtype_or_default(type));
}

void resize_storage(const at::Tensor& tensor, std::int64_t new_bytes) {
  const c10::Storage& storage = tensor.storage();
  const c10::DeviceGuard on_device(tensor.device());
  const auto bytes = static_cast<std::size_t>(new_bytes);
  const c10::DataPtr before = storage.set_data_ptr(device_allocator().allocate(bytes));
  if (const std::size_t kept = std::min(bytes, storage.nbytes()); kept > 0)
    device_allocator().copy_data(storage.mutable_data(), before.get(), kept);
  storage.set_nbytes(bytes);
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  const std::size_t bytes = at::detail::computeStorageNbytes(
      size, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor, static_cast<std::int64_t>(bytes));
  // The dispatcher's schema returns the argument.
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

// As in PyTorch, an empty copy does nothing, and so waits for nothing.
at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return to;
  const at::AutoDispatchBelowADInplaceOrView plain;
  const bool crosses = to.is_cuda() != from.is_cuda();
  const std::string work = !crosses ? "copy_" : to.is_cuda() ? "copy to device" : "copy to host";
  const Stream stream = current_stream((from.is_cuda() ? from : to).get_device());
  // PyTorch orders a copy between two devices with the current streams of both.
  const Stream receiver = to.is_cuda() ? current_stream(to.get_device()) : stream;
  const bool is_pageable = !region_of(to.const_data_ptr()) || !region_of(from.const_data_ptr());
  const auto values = [&](Stream on, const at::Tensor& tensor, Use use) {
    return tensor.is_cuda() || tensor.is_pinned() ? reach(on, tensor, use, work) : tensor;
  };
  const at::Tensor source = values(stream, from, Use::kRead);
  stream_waits_for(receiver, position_of(stream));
  values(receiver, to, Use::kWrite).copy_(source);
  count(crosses ? Counted::kCopies : Counted::kOperators, work);

  if (crosses && !non_blocking) {
    host_waits_for(position_of(stream), work);
  } else if (is_pageable) {
    // The driver may wait here, but nothing may count on it.
    count(Counted::kDrainingWaits, work + " from pageable memory");
  }
  return to;
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  device_allocator().recordStream(tensor.storage().data_ptr(), stream);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  library.impl("resize_", resize).impl("copy_", copy).impl("record_stream", record_stream);
}

// PyTorch's own `UntypedStorage.resize_` needs a build with CUDA, so Python calls this.
TORCH_LIBRARY(simulated_gpu, library) { library.def("resize_storage", resize_storage); }

}  // namespace

void* reach(Stream stream, Range memory, Use use, const std::string& work) {
  access(stream, memory, use, work);
  if (memory.bytes > 0 && !is_allocated(memory))
    fault(work, " reaches past its allocation, or into one that was freed");
  return reachable(memory.first);
}

at::Tensor reach(Stream stream, const at::Tensor& tensor, Use use, const std::string& work) {
  const at::TensorOptions options = at::dtype(tensor.dtype());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  const Range memory{
      static_cast<const char*>(tensor.const_data_ptr()),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
  return at::from_blob(reach(stream, memory, use, work), tensor.sizes(), tensor.strides(), options);
}

at::Tensor result_of(Stream stream, const at::Tensor& values, const std::string& work) {
  if (!values.defined()) return values;
  const at::Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
  at::Tensor result =
      empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {},
                    at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(stream.device)), {});
  reach(stream, result, Use::kWrite, work).copy_(dense);
  return result;
}

}  // namespace simulated_gpu
