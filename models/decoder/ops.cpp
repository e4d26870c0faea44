#include "models/decoder/ops.h"

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>

#include "models/decoder/fused.h"
#include "models/decoder/joined.h"
#include "models/decoder/kernels/row_kernels.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using Tensors = std::vector<at::Tensor>;

constexpr std::int64_t kRowsPerTask = 256;

// Calls `work(T{}, first, count)` for fixed blocks of [0, total), on the rank's threads.
template <typename Work>
void in_blocks(at::ScalarType type, std::int64_t total, std::int64_t block, const Work& work) {
  at::parallel_for(0, (total + block - 1) / block, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin * block; first < end * block; first += block) {
      const std::int64_t count = std::min(block, total - first);
      type == at::kFloat ? work(float{}, first, count) : work(at::BFloat16{}, first, count);
    }
  });
}

// The row kernels read rows that lie some elements apart, as columns of a wider matrix do. A row is
// all axes from `row_axis` on. Returns the tensor as [rows, cols], a copy only if it has to be.
at::Tensor as_rows(const at::Tensor& x, std::int64_t row_axis) {
  const at::Tensor rows = x.reshape({-1, c10::multiply_integers(x.sizes().slice(row_axis))});
  return rows.stride(1) == 1 && rows.stride(0) >= rows.size(1) ? rows : rows.contiguous();
}

struct RmsNorm : Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            double eps) {
    const std::int64_t cols = weight.numel();
    at::Tensor y = at::empty_like(x);
    const at::Tensor scales = x.new_empty({x.numel() / cols}, at::kFloat);
    in_blocks(
        x.scalar_type(), scales.numel(), kRowsPerTask, [&]<typename T>(T, auto row, auto rows) {
          RowKernels<T>::rms_norm(rows, cols, x.const_data_ptr<T>() + row * cols,
                                  weight.const_data_ptr<T>(), static_cast<float>(eps),
                                  y.data_ptr<T>() + row * cols, scales.data_ptr<float>() + row);
        });
    context->save_for_backward({x, weight, scales});
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor y_gradient = gradients[0].contiguous();
    const std::int64_t cols = saved[1].numel();
    const at::Tensor x_gradient = at::empty_like(x);
    const at::Tensor by_block =
        x.new_zeros({saved[2].numel() / kRowsPerTask + 1, cols}, at::kFloat);
    in_blocks(
        x.scalar_type(), saved[2].numel(), kRowsPerTask, [&]<typename T>(T, auto row, auto rows) {
          RowKernels<T>::rms_norm_backward(
              rows, cols, x.const_data_ptr<T>() + row * cols, saved[1].const_data_ptr<T>(),
              saved[2].const_data_ptr<float>() + row, y_gradient.const_data_ptr<T>() + row * cols,
              x_gradient.data_ptr<T>() + row * cols,
              by_block.data_ptr<float>() + row / kRowsPerTask * cols);
        });
    return {x_gradient, by_block.sum(0).to(x.scalar_type()), {}};
  }
};

struct Rotate : Function<Rotate> {
  static at::Tensor turn(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                         float direction) {
    const at::Tensor rows = as_rows(x, 2);
    at::Tensor y = x.new_empty(x.sizes());
    run_row_op(x, [&]<typename T>(T) {
      return RotateOp<T>{x.size(0) * x.size(1),
                         x.size(1),
                         x.size(2),
                         cos.size(1),
                         rows.const_data_ptr<T>(),
                         rows.stride(0),
                         cos.const_data_ptr<float>(),
                         sin.const_data_ptr<float>(),
                         direction,
                         y.data_ptr<T>()};
    });
    return y;
  }

  // Queries and keys from one matmul take one launch.
  static Tensors forward(AutogradContext* context, const at::Tensor& queries,
                         const at::Tensor& keys, const at::Tensor& cos, const at::Tensor& sin) {
    context->save_for_backward({cos, sin});
    const at::Tensor both = view_side_by_side(std::array{as_rows(queries, 2), as_rows(keys, 2)});
    if (!both.defined()) return {turn(queries, cos, sin, 1), turn(keys, cos, sin, 1)};
    const at::Tensor turned =
        turn(both.view({keys.size(0), keys.size(1), -1, keys.size(3)}), cos, sin, 1);
    return {turned.slice(2, 0, queries.size(2)).variable_data(),
            turned.slice(2, queries.size(2)).variable_data()};
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const auto turn_back = [&](const at::Tensor& x) { return turn(x, saved[0], saved[1], -1); };
    return {turn_back(gradients[0]), turn_back(gradients[1]), {}, {}};
  }
};

// Its two matrices have the same strides.
struct Swiglu : Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    context->save_for_backward({gate, up});
    at::Tensor y = gate.new_empty(gate.sizes());
    run_row_op(y, [&]<typename T>(T) {
      return SwigluOp<T>{y.size(0),
                         y.size(1),
                         gate.stride(0),
                         gate.const_data_ptr<T>(),
                         up.const_data_ptr<T>(),
                         y.data_ptr<T>()};
    });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor y = gradients[0].contiguous();
    run_row_op(y, [&]<typename T>(T) {
      return SwigluBackwardOp<T>{y.size(0),
                                 y.size(1),
                                 saved[0].stride(0),
                                 saved[0].data_ptr<T>(),
                                 saved[1].data_ptr<T>(),
                                 y.const_data_ptr<T>()};
    });
    return {saved[0].detach(), saved[1].detach()};
  }
};

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  return x.is_cpu() ? RmsNorm::apply(x.contiguous(), weight, eps) : plain::rms_norm(x, weight, eps);
}

Tensors rotate(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& cos,
               const at::Tensor& sin) {
  return Rotate::apply(queries, keys, cos, sin);
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  const at::Tensor gates = as_rows(gate, gate.dim() - 1);
  const at::Tensor ups = as_rows(up, up.dim() - 1);
  const bool are_alike = gates.stride(0) == ups.stride(0);
  return (are_alike ? Swiglu::apply(gates, ups)
                    : Swiglu::apply(gates.contiguous(), ups.contiguous()))
      .view(gate.sizes());
}

namespace plain {

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  return at::rms_norm(x, weight.sizes(), weight, eps);
}

Tensors rotate(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& cos,
               const at::Tensor& sin) {
  const auto table = [&](const at::Tensor& first, const at::Tensor& second) {
    return at::cat({first, second}, 1).unsqueeze(1).to(keys.scalar_type());
  };
  const at::Tensor along = table(cos, cos);
  const at::Tensor across = table(sin.neg(), sin);
  const auto turn = [&](const at::Tensor& x) {
    return x.mul(along).addcmul(x.roll(cos.size(1), 3), across);
  };
  return {turn(queries), turn(keys)};
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) { return at::silu(gate).mul(up); }

}  // namespace plain
}  // namespace muond::ops
