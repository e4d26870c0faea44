#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <algorithm>
#include <array>

#include "core/kernels/cpu_matmul.h"
#include "core/kernels/kernels.h"
#include "core/kernels/vectorized.h"
#include "core/ops/exact_sum.h"

#ifdef MUOND_HAVE_SGEMMT
// The BLAS's matmul for one triangle of the result. LibTorch has no operator for it.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void sgemmt_(const char* triangle, const char* transpose_a, const char* transpose_b,
                        const int* n, const int* k, const float* alpha, const float* a,
                        const int* lda, const float* b, const int* ldb, const float* beta, float* c,
                        const int* ldc);
#endif

namespace muond {
namespace {

constexpr std::int64_t kPanelRows = 128;
constexpr std::int64_t kMostPanels = 6;

struct VectorLoop {
  static constexpr bool kHasRows = true;

  std::int64_t count;

  template <typename Body>
  void by_rows(std::int64_t cols, Body body) const {
    for (std::int64_t row = 0; row < count / cols; ++row) {
#pragma omp simd
      for (std::int64_t col = 0; col < cols; ++col) body(row * cols + col, row, col);
    }
  }

  template <typename Body>
  void operator()(Body body) const {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) body(i);
  }
};

MUOND_VECTORIZED void run_one(const MomentumOp& op) { run(op, VectorLoop{op.count}); }
MUOND_VECTORIZED void run_one(const DivideOp& op) { run(op, VectorLoop{op.count}); }
MUOND_VECTORIZED void run_one(const MuonOp& op) { run(op, VectorLoop{op.count}); }
MUOND_VECTORIZED void run_one(const AdamOp& op) { run(op, VectorLoop{op.count}); }
MUOND_VECTORIZED void run_one(const BlendOp& op) { run(op, VectorLoop{op.count}); }
MUOND_VECTORIZED void run_one(const ChosenLinesOp& op) { run(op, VectorLoop{op.count}); }

// A variant's op says by `kIsByElement` that its loop may be vectorized. The others are small, have
// loops of their own, or their elements are not independent.
template <typename Op>
MUOND_VECTORIZED void run_one(const Op& op) {
  if constexpr (requires { Op::kIsByElement; }) {
    run(op, VectorLoop{op.count});
  } else {
    run(op, [&](auto body) {
      for (std::int64_t i = 0; i < op.count; ++i) body(i);
    });
  }
}

template <typename T>
double row_dot(const T* a, const T* b, std::int64_t cols) {
  const auto term = [=](std::int64_t i) {
    return static_cast<double>(static_cast<float>(a[i])) * static_cast<float>(b[i]);
  };
  if (cols == 1) return term(0);
  std::array<double, kDotLanes> lanes{};
  std::int64_t start = 0;
  for (; start + kDotLanes <= cols; start += kDotLanes) {
#pragma omp simd
    for (int lane = 0; lane < kDotLanes; ++lane) lanes[lane] += term(start + lane);
  }
  for (int lane = 0; start + lane < cols; ++lane) lanes[lane] += term(start + lane);
  for (int half = kDotLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

MUOND_VECTORIZED void run_one(const RowDotOp& op) {
  std::array<std::int64_t, exact_sum::kWords> total{};
  with_pointer(op.a, [&](const auto* a) {
    const auto* b = static_cast<decltype(a)>(op.b);
    for (std::int64_t row = 0; row < op.rows; ++row) {
      const double dot = row_dot(a + row * op.cols, b + row * op.cols, op.cols);
      if (op.per_row != nullptr) op.per_row[row] = dot;
      exact_sum::add_to(total.data(), dot);
    }
  });
  if (op.exact_total == nullptr) return;
  for (int word = 0; word < exact_sum::kWords; ++word)
    exact_sum::add_atomically(op.exact_total + word, total[word]);
}

template <typename Op>
void run_all(std::span<const Op> ops) {
  at::parallel_for(0, std::ssize(ops), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) run_one(ops[i]);
  });
}

#ifdef MUOND_HAVE_SGEMMT
// The mirror is made in tiles that stay in the first-level cache.
void mirror_lower_triangle(float* matrix, std::int64_t side, std::int64_t stride) {
  constexpr std::int64_t kTile = 8;
  for (std::int64_t top = 0; top < side; top += kTile) {
    const auto copy = [=](std::int64_t col, std::int64_t rows) {
      for (std::int64_t row = top; row < top + rows; ++row)
        matrix[row * stride + col] = matrix[col * stride + row];
    };
    for (std::int64_t col = top; col < std::min(side, top + kTile); ++col) copy(col, col - top);
    for (std::int64_t col = top + kTile; col < side; ++col) copy(col, kTile);
  }
}

// The BLAS is column-major, so it is asked for the upper triangle of b' a'.
void multiply_triangle(const Matmul& p) {
  const auto transposed = [](const at::Tensor& x) {
    return x.stride(2) != 1 || x.stride(1) < x.size(2);
  };
  const auto leading = [&](const at::Tensor& x) {
    return static_cast<int>(transposed(x) ? std::max(x.stride(2), x.size(1)) : x.stride(1));
  };
  const auto side = static_cast<int>(p.out.size(1));
  const auto depth = static_cast<int>(p.a.size(2));
  const auto alpha = static_cast<float>(p.alpha);
  const auto beta = static_cast<float>(p.addend.defined() ? p.beta : 0);
  const int lda = leading(p.a);
  const int ldb = leading(p.b);
  const auto ldc = static_cast<int>(p.out.stride(1));
  if (p.addend.defined()) p.out.copy_(p.addend);
  for (std::int64_t i = 0; i < p.out.size(0); ++i) {
    auto* out = p.out[i].data_ptr<float>();
    sgemmt_("U", transposed(p.b) ? "T" : "N", transposed(p.a) ? "T" : "N", &side, &depth, &alpha,
            p.b[i].const_data_ptr<float>(), &ldb, p.a[i].const_data_ptr<float>(), &lda, &beta, out,
            &ldc);
    mirror_lower_triangle(out, side, ldc);
  }
}
#endif

class CpuKernels final : public Kernels {
 public:
  [[nodiscard]] std::string processor() const override {
    std::string name = at::get_cpu_capability();
#if defined(__x86_64__)
    name.insert(0, __builtin_cpu_is("amd") ? "AMD " : "Intel ");
#endif
    return detect_hardware(at::kCPU) == NsHardware::kCpuBf16 ? name + " BF16" : name;
  }

  void run(const OpList& ops) const override {
    std::visit([](auto list) { run_all(list); }, ops);
  }

  void multiply(const Matmul& p) const override {
    if (p.symmetric && !cpu_matmul_skips_a_triangle()) {
#ifdef MUOND_HAVE_SGEMMT
      if (p.out.scalar_type() == at::kFloat) return multiply_triangle(p);
#endif
      const std::int64_t panels = std::min(kMostPanels, p.out.size(1) / kPanelRows);
      if (panels > 1) return multiply_by_panels(p, static_cast<int>(panels));
    }
    for (std::int64_t i = 0; i < p.out.size(0); ++i) {
      multiply_on_cpu({p.out[i], p.a[i], p.b[i], p.alpha,
                       p.addend.defined() ? p.addend[i] : p.addend, p.beta, p.symmetric});
    }
  }
};

}  // namespace

const Kernels& cpu_kernels() {
  static const CpuKernels kernels;
  return kernels;
}

}  // namespace muond
