#include "core/optim/newton_schulz.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <utility>

#include "core/kernels/kernels.h"

namespace muond {
namespace {

// Iterates on X as it is stored. A tall X takes each matmul from the other side, so nothing is
// ever transposed in memory.
class Iteration {
 public:
  Iteration(const NsMethod& method, at::Tensor x)
      : method_(method),
        kernels_(kernels_for(x.device())),
        x_(std::move(x)),
        next_(at::empty_like(x_)) {}

  at::Tensor run() {
    std::span<const NsTriple> steps = method_.steps;
    if (method_.segments.empty()) {
      for (const NsTriple& step : steps) standard_step(step);
    }
    for (const int length : method_.segments) {
      gram_segment(steps.first(length));
      steps = steps.subspan(length);
    }
    return x_;
  }

 private:
  void standard_step(const NsTriple& step) { apply(higher_terms(gram_matrix(), step), step[0]); }

  // b R + c R R
  [[nodiscard]] at::Tensor higher_terms(const at::Tensor& r, const NsTriple& step) const {
    const auto [a, b, c] = step;
    return c == 0 ? r.mul(b) : symmetric(r, r, c, r, b);
  }

  // The same steps on the small matrix R = X X', collecting their product in Q. Z leaves out its
  // `a I`, which would swamp the rest in 16 bits.
  void gram_segment(std::span<const NsTriple> steps) {
    at::Tensor r = gram_matrix();
    at::Tensor q;
    for (const NsTriple& step : steps) {
      const double a = step[0];
      const at::Tensor z = higher_terms(r, step);
      if (steps.size() == 1) {
        apply(z, a);
        return;
      }
      if (&step != &steps.back()) {
        const at::Tensor t = symmetric(r, z, 1, r, a);
        r = symmetric(z, t, 1, t, a);
      }
      if (q.defined()) {
        q = symmetric(q, z, 1, q, a);
      } else {
        q = z;
        q.diagonal(0, 1, 2).add_(a);
      }
    }
    apply(q, 0);
  }

  [[nodiscard]] bool tall() const { return x_.size(1) > x_.size(2); }

  [[nodiscard]] at::Tensor gram_matrix() const {
    return tall() ? symmetric(x_.mT(), x_, 1, {}, 0) : symmetric(x_, x_.mT(), 1, {}, 0);
  }

  // X = keep * X + factor X
  void apply(const at::Tensor& factor, double keep) {
    multiply({next_, tall() ? x_ : factor, tall() ? factor.mT() : x_, 1,
              keep == 0 ? at::Tensor() : x_, keep});
    std::swap(x_, next_);
  }

  [[nodiscard]] at::Tensor symmetric(const at::Tensor& a, const at::Tensor& b, double alpha,
                                     const at::Tensor& addend, double beta) const {
    at::Tensor out = at::empty({a.size(0), a.size(1), a.size(1)}, a.options());
    multiply({out, a, b, alpha, addend, beta, /*symmetric=*/method_.mirrors});
    return out;
  }

  void multiply(const Matmul& p) const {
    if (method_.fused || !p.addend.defined()) {
      kernels_.multiply(p);
      return;
    }
    kernels_.multiply({p.out, p.a, p.b, 1, {}, 0, p.symmetric});
    p.out.mul_(p.alpha).add_(p.addend.mul(p.beta));
  }

  const NsMethod& method_;
  const Kernels& kernels_;
  at::Tensor x_;
  at::Tensor next_;
};

at::Tensor norms_of(const at::Tensor& matrices) {
  const at::Tensor squares =
      at::empty({matrices.size(0), matrices.size(1)}, matrices.options().dtype(at::kDouble));
  const RowDotOp op{squares.numel(),     matrices.size(2), elements_of(matrices),
                    matrices.data_ptr(), nullptr,          squares.data_ptr<double>()};
  kernels_for(matrices.device()).run(std::array{op});
  return squares.sum(1).sqrt_();
}

at::Tensor divisors_for(const NsMethod& method, const at::Tensor& norms) {
  // Upstream holds a BF16 matrix's norm in BF16 too.
  const at::Tensor held = method.work == at::kBFloat16 ? norms.to(at::kBFloat16) : norms;
  return (method.add_eps ? held.mul(method.norm_factor).add_(method.eps)
                         : held.clamp_min(method.eps))
      .to(at::kDouble);
}

}  // namespace

at::Tensor orthogonalize(const NsMethod& method, const at::Tensor& matrices) {
  TORCH_CHECK(matrices.dim() == 3 && matrices.is_contiguous() &&
              matrices.scalar_type() == method.input);
  at::Tensor norms = norms_of(matrices);
  const at::Tensor divisors = divisors_for(method, norms);

  const at::Tensor output = matrices.view(method.output());
  const at::Tensor x =
      method.work == method.output() ? output : at::empty_like(matrices, method.work);
  const std::int64_t count = matrices.size(1) * matrices.size(2);
  const auto matrix = [&](const at::Tensor& batch, std::int64_t i) {
    return Elements{static_cast<char*>(batch.data_ptr()) + i * count * batch.element_size(),
                    batch.scalar_type()};
  };
  std::vector<DivideOp> ops;
  ops.reserve(matrices.size(0));
  for (std::int64_t i = 0; i < matrices.size(0); ++i) {
    ops.push_back(
        {count, matrix(matrices, i), matrix(x, i), divisors.const_data_ptr<double>() + i});
  }
  kernels_for(matrices.device()).run(ops);

  const at::Tensor result = Iteration(method, x).run();
  if (!result.is_same(output)) output.copy_(result);
  return norms;
}

std::int64_t orthogonalize_bytes(const NsMethod& method, std::int64_t rows, std::int64_t cols) {
  const std::int64_t side = std::min(rows, cols);
  // The next X, a copy in the working type, and an unfused matmul's scaled addend.
  const int copies =
      1 + static_cast<int>(method.work != method.output()) + static_cast<int>(!method.fused);
  // The Gram iteration holds R, Z, T, Q and one result.
  const int squares = method.segments.empty() ? 2 : 5;
  return (copies * rows * cols + squares * side * side) *
         static_cast<std::int64_t>(c10::elementSize(method.work));
}

}  // namespace muond
