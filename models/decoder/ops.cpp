#include "models/decoder/ops.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/nll_loss_backward.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/kernels/cpu_product.h"
#include "core/kernels/row_kernels.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using Tensors = std::vector<at::Tensor>;

constexpr std::int64_t kRowsPerTask = 256;
constexpr std::int64_t kElementsPerTask = 1 << 16;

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

at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_cpu()) return a.mm(b);
  at::Tensor out = a.new_empty({a.size(0), b.size(1)});
  multiply_on_cpu(out, a, b);
  return out;
}

struct Linear : Function<Linear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    return product(x, weight.t());
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    return {context->needs_input_grad(0) ? product(gradients[0], saved[1]) : at::Tensor(),
            context->needs_input_grad(1) ? product(gradients[0].t(), saved[0]) : at::Tensor()};
  }
};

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
    at::Tensor y = at::empty_like(x);
    const std::int64_t length = x.size(1);
    const std::int64_t heads = x.size(2);
    const std::int64_t half = cos.size(1);
    in_blocks(x.scalar_type(), x.size(0) * length, kRowsPerTask,
              [&]<typename T>(T, auto first, auto count) {
                const T* from = x.const_data_ptr<T>();
                T* to = y.data_ptr<T>();
                const auto* cosines = cos.const_data_ptr<float>();
                const auto* sines = sin.const_data_ptr<float>();
                for (std::int64_t token = first; token < first + count; ++token) {
                  const std::int64_t at = token * heads * 2 * half;
                  const std::int64_t angles = token % length * half;
                  RowKernels<T>::rotate(heads, half, from + at, cosines + angles, sines + angles,
                                        direction, to + at);
                }
              });
    return y;
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin) {
    context->save_for_backward({cos, sin});
    return turn(x, cos, sin, 1);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    return {turn(gradients[0].contiguous(), saved[0], saved[1], -1), {}, {}};
  }
};

struct Swiglu : Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    context->save_for_backward({gate, up});
    at::Tensor y = at::empty_like(gate);
    in_blocks(y.scalar_type(), y.numel(), kElementsPerTask,
              [&]<typename T>(T, auto at, auto count) {
                RowKernels<T>::swiglu(count, gate.const_data_ptr<T>() + at,
                                      up.const_data_ptr<T>() + at, y.data_ptr<T>() + at);
              });
    return y;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor y = gradients[0].contiguous();
    Tensors results{at::empty_like(y), at::empty_like(y)};
    in_blocks(
        y.scalar_type(), y.numel(), kElementsPerTask, [&]<typename T>(T, auto at, auto count) {
          RowKernels<T>::swiglu_backward(count, saved[0].const_data_ptr<T>() + at,
                                         saved[1].const_data_ptr<T>() + at,
                                         y.const_data_ptr<T>() + at, results[0].data_ptr<T>() + at,
                                         results[1].data_ptr<T>() + at);
        });
    return results;
  }
};

std::int64_t head_chunk_rows(std::int64_t rows, std::int64_t vocab_size, bool on_gpu) {
  constexpr std::int64_t kFewestForAFastProduct = 256;
  return std::min(
      rows, std::max(kFewestForAFastProduct, (std::int64_t{1} << (on_gpu ? 27 : 22)) / vocab_size));
}

// The summed loss of a chunk of logits and, in `training`, its gradient, which may take their
// place.
std::pair<at::Tensor, at::Tensor> cross_entropy(at::Tensor logits, const at::Tensor& targets,
                                                bool training) {
  if (!logits.is_cpu()) {
    const at::ScalarType type = logits.scalar_type();
    const at::Tensor logs = std::exchange(logits, {}).log_softmax(1, at::kFloat);
    const at::Tensor loss = at::nll_loss(logs, targets, {}, at::Reduction::Sum, kNoTarget);
    if (!training) return {loss, {}};
    const at::Tensor one = loss.new_ones({});
    return {loss,
            at::_log_softmax_backward_data(
                at::nll_loss_backward(one, logs, targets, {}, at::Reduction::Sum, kNoTarget, one),
                logs, 1, at::kFloat)
                .to(type)};
  }
  const std::int64_t cols = logits.size(1);
  const at::Tensor losses = logits.new_zeros({logits.size(0)}, at::kFloat);
  const auto wanted = targets.accessor<std::int64_t, 1>();
  in_blocks(logits.scalar_type(), logits.size(0), 1, [&]<typename T>(T, auto row, auto /*rows*/) {
    T* own = logits.data_ptr<T>() + row * cols;
    if (wanted[row] == kNoTarget) {
      std::fill_n(own, cols, T(0));
      return;
    }
    TORCH_CHECK(wanted[row] >= 0 && wanted[row] < cols, "a target is outside the vocabulary");
    losses.data_ptr<float>()[row] = RowKernels<T>::cross_entropy(cols, own, wanted[row], training);
  });
  return {losses.sum(), logits};
}

// Forms both gradients in the forward pass, while each chunk's logits are at hand.
struct HeadLoss : Function<HeadLoss> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& targets, bool training) {
    const std::int64_t rows = head_chunk_rows(x.size(0), weight.size(0), x.is_cuda());
    at::Tensor loss = x.new_zeros({}, at::kFloat);
    Tensors x_gradients;
    at::Tensor weight_gradient;
    for (std::int64_t top = 0; top < x.size(0); top += rows) {
      const at::Tensor part = x.slice(0, top, top + rows);
      const auto [own, slopes] =
          cross_entropy(product(part, weight.t()), targets.slice(0, top, top + rows), training);
      loss.add_(own);
      if (!training) continue;
      x_gradients.push_back(product(slopes, weight));
      if (!weight.requires_grad()) continue;
      const at::Tensor term = product(slopes.t(), part);
      weight_gradient = top == 0 ? term.to(at::kFloat) : weight_gradient.add_(term);
    }
    if (training) context->saved_data = {{"x", at::cat(x_gradients)}, {"weight", weight_gradient}};
    return loss;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    Tensors results(4);
    for (int index = 0; const char* name : {"x", "weight"}) {
      const at::Tensor saved = std::move(context->saved_data[name]).toTensor();
      // The product is in FP32, since CUDA would otherwise round the factor to BF16 first.
      results[index++] = saved.defined() ? saved.to(at::kFloat).mul_(gradients[0]) : saved;
    }
    return results;
  }
};

}  // namespace

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight) {
  if (!x.is_cpu()) return plain::linear(x, weight);
  return Linear::apply(x.flatten(0, -2), weight).unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  return x.is_cpu() ? RmsNorm::apply(x.contiguous(), weight, eps) : plain::rms_norm(x, weight, eps);
}

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  return x.is_cpu() ? Rotate::apply(x.contiguous(), cos, sin) : plain::rotate(x, cos, sin);
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  return gate.is_cpu() ? Swiglu::apply(gate.contiguous(), up.contiguous())
                       : plain::swiglu(gate, up);
}

at::Tensor head_loss(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& targets) {
  return HeadLoss::apply(x, weight, targets, at::GradMode::is_enabled());
}

std::int64_t head_loss_bytes(std::int64_t rows, std::int64_t vocab_size, std::int64_t width,
                             std::int64_t element_bytes, bool on_gpu) {
  // On a GPU, a chunk's log-probabilities and their two gradients in FP32, and in BF16 a rounded
  // copy. The CPU turns the logits into their gradient in place.
  const std::int64_t per_logit = on_gpu ? 3 * 4 + (element_bytes == 2 ? 2 : 0) : element_bytes;
  // Then a chunk's term of the weight's gradient, and the input's gradient in pieces and whole.
  return head_chunk_rows(rows, vocab_size, on_gpu) * vocab_size * per_logit +
         (vocab_size + 2 * rows) * width * element_bytes;
}

namespace plain {

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight) { return at::linear(x, weight); }

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  return at::rms_norm(x, weight.sizes(), weight, eps);
}

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const auto table = [&](const at::Tensor& first, const at::Tensor& second) {
    return at::cat({first, second}, 1).unsqueeze(1).to(x.scalar_type());
  };
  return x.mul(table(cos, cos)).addcmul(x.roll(cos.size(1), 3), table(sin.neg(), sin));
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) { return at::silu(gate).mul(up); }

}  // namespace plain
}  // namespace muond::ops
