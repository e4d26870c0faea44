#include "core/kernels/cuda/cublas_matmul.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

namespace muond::cuda {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLASLt failed: ") + cublasLtGetStatusString(status));
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

// The transposes of some matrices, as the column-major arrays that cuBLAS sees.
struct Operand {
  explicit Operand(const GpuMatmul::Matrices& x)
      : transposed(x.strides[2] != 1 || x.strides[1] < x.sizes[2]),
        rows(x.sizes[transposed ? 1 : 2]),
        cols(x.sizes[transposed ? 2 : 1]),
        leading(std::max(rows, x.strides[transposed ? 2 : 1])),
        batch_stride(x.strides[0]) {
    const std::int64_t element_bytes = x.first.type == c10::ScalarType::Float ? 4 : 2;
    const std::uint64_t offsets =
        reinterpret_cast<std::uintptr_t>(x.first.data) |
        static_cast<std::uint64_t>((leading | batch_stride) * element_bytes);
    alignment = std::uint32_t{1} << std::countr_zero(offsets | 256);
  }

  auto operator<=>(const Operand&) const = default;

  bool transposed;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t leading;
  std::int64_t batch_stride;
  std::uint32_t alignment = 0;
};

// All that the choice of an algorithm depends on.
struct Problem {
  auto operator<=>(const Problem&) const = default;

  int device;
  cudaDataType type;
  std::int32_t batch;
  std::array<Operand, 4> operands;  // cuBLAS's A, B, C and D.
};

class Plan {
 public:
  Plan(cublasLtHandle_t handle, const Problem& problem) : handle_(handle) {
    cublasLtMatmulDesc_t operation = nullptr;
    check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    operation_.reset(operation);
    for (const auto& [attribute, index] :
         {std::pair{CUBLASLT_MATMUL_DESC_TRANSA, 0}, {CUBLASLT_MATMUL_DESC_TRANSB, 1}}) {
      const cublasOperation_t value =
          problem.operands.at(index).transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      check(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value));
    }
    for (const Operand& operand : problem.operands) add_layout(problem, operand);
    choose_algorithm(problem);
  }

  void run(const GpuMatmul& p, const GpuLauncher::Allocate& workspace, cudaStream_t stream) const {
    check(cublasLtMatmul(handle_, operation_.get(), &p.alpha, p.b.first.data, layouts_[0].get(),
                         p.a.first.data, layouts_[1].get(), &p.beta, p.addend.first.data,
                         layouts_[2].get(), p.out.first.data, layouts_[3].get(), &choice_.algo,
                         workspace(static_cast<std::int64_t>(choice_.workspaceSize)),
                         choice_.workspaceSize, stream));
  }

 private:
  void add_layout(const Problem& problem, const Operand& operand) {
    cublasLtMatrixLayout_t layout = nullptr;
    check(cublasLtMatrixLayoutCreate(&layout, problem.type, operand.rows, operand.cols,
                                     operand.leading));
    layouts_.emplace_back(layout, cublasLtMatrixLayoutDestroy);
    check(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                           &problem.batch, sizeof problem.batch));
    check(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                           &operand.batch_stride, sizeof operand.batch_stride));
  }

  // Takes cuBLAS's first suggestion, which depends on the problem alone, never on a timing.
  void choose_algorithm(const Problem& problem) {
    cublasLtMatmulPreference_t preference = nullptr;
    check(cublasLtMatmulPreferenceCreate(&preference));
    const Owned<cublasLtMatmulPreference_t> owner(preference, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    // The other schemes add partial sums in 16 bits or in no fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.operands[0].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.operands[1].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.operands[2].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.operands[3].alignment);
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), layouts_[0].get(),
                                         layouts_[1].get(), layouts_[2].get(), layouts_[3].get(),
                                         preference, 1, &choice_, &found));
    if (found != 1) throw std::runtime_error("cuBLASLt has no algorithm for this matmul");
  }

  cublasLtHandle_t handle_;
  Owned<cublasLtMatmulDesc_t> operation_{nullptr, cublasLtMatmulDescDestroy};
  std::vector<Owned<cublasLtMatrixLayout_t>> layouts_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

const Plan& plan_for(const Problem& problem) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  static std::map<Problem, Plan> plans;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[problem.device];
  if (handle == nullptr) check(cublasLtCreate(&handle));
  return plans.try_emplace(problem, handle, problem).first->second;
}

}  // namespace

// cuBLAS is column-major, so it is asked for out' = b' a'.
void cublas_multiply(const GpuMatmul& p, const GpuLauncher::Allocate& workspace, int device,
                     cudaStream_t stream) {
  const c10::ScalarType type = p.out.first.type;
  const cudaDataType half = type == c10::ScalarType::Half ? CUDA_R_16F : CUDA_R_16BF;
  plan_for({device,
            type == c10::ScalarType::Float ? CUDA_R_32F : half,
            static_cast<std::int32_t>(p.out.sizes[0]),
            {Operand(p.b), Operand(p.a), Operand(p.addend), Operand(p.out)}})
      .run(p, workspace, stream);
}

}  // namespace muond::cuda
