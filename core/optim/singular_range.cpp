#include "core/optim/singular_range.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_eigvalsh.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <random>
#include <span>

#include "core/kernels/staging.h"

namespace muond {
namespace {

constexpr std::int64_t kMostLanczosSteps = 128;
// A residual this short is zero: the steps so far have found all that the start vector reaches.
constexpr double kBreakdown = 1e-15;

at::Tensor lengths_of(const at::Tensor& vectors) { return vectors.bmm(vectors.mT()).sqrt_(); }

// A unit vector of random signs and sizes, the same each time.
at::Tensor start_vector(std::int64_t side) {
  std::minstd_rand draw;  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> values(side);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(draw); });
  const at::Tensor start = at::tensor(values).view({1, 1, side});
  return start.div(lengths_of(start));
}

// Lanczos without reorthogonalization repeats eigenvalues that it has found, which leaves the
// extreme ones as they are. For that, a small matrix takes more steps than it has rows.
at::Tensor lanczos(const at::Tensor& grams) {
  const std::int64_t side = grams.size(1);
  at::Tensor vector = send_to(grams.device(), start_vector(side)).repeat({grams.size(0), 1, 1});
  at::Tensor before;
  std::vector<at::Tensor> diagonal;
  std::vector<at::Tensor> below;
  while (std::ssize(diagonal) < std::min(kMostLanczosSteps, 3 * side)) {
    const at::Tensor residual = vector.bmm(grams);
    if (before.defined()) residual.addcmul_(before, below.back(), -1);
    residual.addcmul_(vector, diagonal.emplace_back(residual.bmm(vector.mT())), -1);
    below.push_back(lengths_of(residual));
    before = std::exchange(vector, residual.div_(below.back().clamp_min(kBreakdown)));
  }
  return at::cat({at::cat(diagonal, 2), at::cat(below, 2)}, 1);
}

// By bisection on Sturm's count of the eigenvalues below a number. LibTorch has only a dense
// solver, which for the thousands of matrices of a mixture would take longer than a step.
double tridiagonal_eigenvalue(std::span<const float> diagonal, const float* below,
                              std::size_t index) {
  const auto count_below = [&](double bound) {
    std::size_t count = 0;
    double pivot = 1;
    for (std::size_t i = 0; i < diagonal.size(); ++i) {
      pivot = diagonal[i] - bound - (i == 0 ? 0 : double{below[i - 1]} * below[i - 1] / pivot);
      if (pivot < 0) ++count;
    }
    return count;
  };
  double low = 0;
  double high =
      std::ranges::max(diagonal) + 2.0 * *std::max_element(below, below + diagonal.size());
  for (int halving = 0; halving < 32; ++halving) {
    const double middle = (low + high) / 2;
    (count_below(middle) > index ? high : low) = middle;
  }
  return low;
}

at::Tensor extreme_eigenvalues(const at::Tensor& tridiagonals) {
  const std::int64_t steps = tridiagonals.size(2);
  std::vector<double> extremes;
  for (std::int64_t matrix = 0; matrix < tridiagonals.size(0); ++matrix) {
    const float* diagonal = tridiagonals.const_data_ptr<float>() + matrix * 2 * steps;
    const float* below = diagonal + steps;
    const std::size_t last =
        std::find_if(below, below + steps - 1, [](float x) { return x < kBreakdown; }) - below;
    for (const std::size_t index : {std::size_t{0}, last})
      extremes.push_back(tridiagonal_eigenvalue({diagonal, last + 1}, below, index));
  }
  return at::tensor(extremes).view({-1, 2});
}

}  // namespace

SingularRange::SingularRange(const at::Tensor& matrices) {
  at::Tensor wide = matrices.to(at::kFloat);
  if (wide.size(1) > wide.size(2)) wide = wide.mT();
  // Coefficients of the user's own may diverge, which must not fail the eigensolver.
  const at::Tensor grams = wide.bmm(wide.mT()).nan_to_num_(1e12, 1e12, -1e12).clamp_(-1e12, 1e12);
  if (!grams.is_cpu()) {
    tridiagonals_ = fetch_later(lanczos(grams));
    return;
  }
  const at::Tensor all = at::linalg_eigvalsh(grams).to(at::kDouble);
  eigenvalues_ = at::stack({all.select(1, 0), all.select(1, -1)}, 1);
}

at::Tensor SingularRange::values() const {
  return (eigenvalues_.defined() ? eigenvalues_ : extreme_eigenvalues(tridiagonals_))
      .clamp_min(0)
      .sqrt();
}

std::int64_t SingularRange::bytes(std::int64_t rows, std::int64_t cols) {
  const std::int64_t side = std::min(rows, cols);
  // The matrix in FP32, its Gram matrix, and the eigensolver's copy of that.
  return (rows * cols + 2 * side * side) * static_cast<std::int64_t>(sizeof(float));
}

}  // namespace muond
