#include "models/decoder/ops.h"

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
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
  // Both matrices have a row for each of the tables' positions in each sequence.
  static void turn(const at::Tensor& from, const at::Tensor& to, const at::Tensor& cos,
                   const at::Tensor& sin, float direction) {
    run_row_op(from, [&]<typename T>(T) {
      return RotateOp<T>{from.size(0),
                         cos.size(0),
                         from.size(1) / (2 * cos.size(1)),
                         cos.size(1),
                         from.const_data_ptr<T>(),
                         from.stride(0),
                         cos.const_data_ptr<float>(),
                         sin.const_data_ptr<float>(),
                         direction,
                         to.data_ptr<T>(),
                         to.stride(0)};
    });
  }

  static at::Tensor turned(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                           float direction) {
    at::Tensor y = x.new_empty(x.sizes());
    turn(as_rows(x, 2), as_rows(y, 2), cos, sin, direction);
    return y;
  }

  // Queries and keys from one matmul take one launch.
  static Tensors forward(AutogradContext* context, const at::Tensor& queries,
                         const at::Tensor& keys, const at::Tensor& cos, const at::Tensor& sin) {
    context->save_for_backward({cos, sin});
    const at::Tensor both = view_side_by_side(std::array{as_rows(queries, 2), as_rows(keys, 2)});
    if (!both.defined()) return {turned(queries, cos, sin, 1), turned(keys, cos, sin, 1)};
    const at::Tensor all =
        turned(both.view({keys.size(0), keys.size(1), -1, keys.size(3)}), cos, sin, 1);
    return {all.slice(2, 0, queries.size(2)).variable_data(),
            all.slice(2, queries.size(2)).variable_data()};
  }

  // Gradients that lie side by side stay there, beside the values' one, for the matmul before.
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor both =
        view_side_by_side(std::array{as_rows(gradients[0], 2), as_rows(gradients[1], 2)});
    if (both.defined()) turn(both, both, saved[0], saved[1], -1);
    const auto turn_back = [&](const at::Tensor& x) {
      return both.defined() ? x : turned(x, saved[0], saved[1], -1);
    };
    return {turn_back(gradients[0]), turn_back(gradients[1]), {}, {}};
  }
};

struct Split : Function<Split> {
  static Tensors forward(AutogradContext* /*context*/, const at::Tensor& x,
                         const std::vector<std::int64_t>& widths) {
    Tensors parts = x.split_with_sizes(widths, -1);
    for (at::Tensor& part : parts) part = part.variable_data();
    return parts;
  }

  static Tensors backward(AutogradContext* /*context*/, Tensors gradients) {
    const std::vector<std::int64_t> rows(gradients[0].sizes().begin(),
                                         gradients[0].sizes().end() - 1);
    for (at::Tensor& gradient : gradients) gradient = gradient.flatten(0, -2);
    return {join_columns(gradients).unflatten(0, rows), {}};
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

Tensors split(const at::Tensor& x, const std::vector<std::int64_t>& widths) {
  return Split::apply(x, widths);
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
