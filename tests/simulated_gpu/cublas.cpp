// cuBLASLt's matmul on column-major matrices, with its rules on strides and alignment.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <cublasLt.h>

#include <cstring>

#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/stream_handles.h"
#include "tests/simulated_gpu/tensors.h"

struct cublasLtContext {
  int device;
};

struct cublasLtMatmulDescOpaque_t {
  std::array<cublasOperation_t, 2> transposes{};
};

struct cublasLtMatrixLayoutOpaque_t {
  at::ScalarType type;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t leading;
  std::int32_t batch = 1;
  std::int64_t batch_stride = 0;
};

struct cublasLtMatmulPreferenceOpaque_t {
  cublasLtMatmulAlgo_t algorithm{{256, 256, 256, 256}};
};

using namespace simulated_gpu;

namespace {

template <typename Field>
cublasStatus_t set(Field& field, const void* value, std::size_t bytes) {
  if (bytes != sizeof field) fault("cuBLASLt got an attribute of ", bytes, " bytes");
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t destroy(Object* object) {
  delete object;
  return CUBLAS_STATUS_SUCCESS;
}

// As [batch, rows, cols].
at::Tensor matrices_at(const void* start, const cublasLtMatrixLayoutOpaque_t& layout,
                       std::uint32_t alignment, Stream stream, Use use) {
  const auto [type, rows, cols, leading, batch, batch_stride] = layout;
  if (leading < rows || reinterpret_cast<std::uintptr_t>(start) % alignment != 0)
    fault("cuBLASLt got a matrix whose columns overlap, or are not aligned as was promised");
  const std::int64_t elements = (batch - 1) * batch_stride + (cols - 1) * leading + rows;
  const Range memory{static_cast<const char*>(start), elements * c10::elementSize(type)};
  return at::from_blob(reach(stream, memory, use, "cublasLtMatmul"), {batch, rows, cols},
                       {batch_stride, 1, leading}, type);
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext{current_device()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t /*compute*/, cudaDataType /*scale*/) {
  *operation = new cublasLtMatmulDescOpaque_t;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t bytes) {
  return set(operation->transposes.at(attribute), value, bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t cols,
                                          std::int64_t leading) {
  constexpr std::array kTypes{at::kFloat, at::kHalf, at::kBFloat16};
  *layout = new cublasLtMatrixLayoutOpaque_t{kTypes.at(type), static_cast<std::int64_t>(rows),
                                             static_cast<std::int64_t>(cols), leading};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, std::size_t bytes) {
  return attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? set(layout->batch, value, bytes)
                                                         : set(layout->batch_stride, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  *preference = new cublasLtMatmulPreferenceOpaque_t;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, std::size_t bytes) {
  if (attribute > CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES) return CUBLAS_STATUS_SUCCESS;
  return set(preference->algorithm.alignments[attribute], value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*operation*/, cublasLtMatrixLayout_t /*a*/,
    cublasLtMatrixLayout_t /*b*/, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
    cublasLtMatmulPreference_t preference, int /*wanted*/, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  *results = {preference->algorithm, 0};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* /*workspace*/,
                              std::size_t /*workspace_bytes*/, cudaStream_t stream) {
  const at::AutoDispatchBelowADInplaceOrView plain;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Stream on = stream_of(stream);
  if (on.device != handle->device) fault("cuBLASLt got the handle of another device");
  const auto read = [&](int operand, const void* start, cublasLtMatrixLayout_t layout) {
    const at::Tensor values =
        matrices_at(start, *layout, algorithm->alignments[operand], on, Use::kRead).to(at::kFloat);
    return operand < 2 && operation->transposes.at(operand) == CUBLAS_OP_T ? values.mT() : values;
  };
  const at::Tensor left = read(0, a, a_layout);
  const at::Tensor result = left.bmm(read(1, b, b_layout)).mul_(*static_cast<const float*>(alpha));
  if (const float keep = *static_cast<const float*>(beta); keep != 0)
    result.add_(read(2, c, c_layout), keep);
  const at::Tensor out = matrices_at(d, *d_layout, algorithm->alignments[3], on, Use::kWrite);
  if (out.sizes() != result.sizes()) fault("cuBLASLt got a result of another shape");
  out.copy_(result);
  count(Counted::kOperators, "cublasLtMatmul");
  count(Counted::kFlops, "cublasLtMatmul", 2 * result.numel() * left.size(2));
  return CUBLAS_STATUS_SUCCESS;
}
