// The operators that read a Weight.

#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/nll_loss.h>

#include <bit>

#include "core/kernels/cpu_matmul.h"
#include "models/decoder/fused.h"
#include "models/decoder/joined.h"
#include "models/decoder/saved_weights.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using Tensors = std::vector<at::Tensor>;

// out = a b + addend, where `addend` may be undefined or `out` itself. Only an FP32 sum has another
// type than its factors.
void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend,
              bool is_plain = false) {
  if (out.is_cpu()) return multiply_on_cpu({out, a, b, 1, addend, 1});
  const int beta = addend.defined() ? 1 : 0;
  if (out.scalar_type() == a.scalar_type()) {
    at::addmm_out(out, addend.defined() ? addend : out, a, b, beta);
  } else if (!is_plain) {
    at::addmm_out(out, out, a, b, at::kFloat, beta);
  } else {
    addend.defined() ? out.add_(a.mm(b)) : out.copy_(a.mm(b));
  }
}

// sum += a b. An undefined sum starts, with this type.
void add_matmul(at::Tensor& sum, at::ScalarType type, const at::Tensor& a, const at::Tensor& b,
                bool is_plain = false) {
  const at::Tensor before = sum;
  if (!sum.defined()) sum = a.new_empty({a.size(0), b.size(1)}, type);
  multiply(sum, a, b, before, is_plain);
}

// Calls `use(joined, first)` for each run of joined weights, of which the first is
// `weights[first]`.
template <typename Use>
void for_each_joined(std::span<const Weight> weights, const Use& use) {
  for (std::size_t first = 0, count = 0; first < weights.size(); first += count) {
    count = count_joined(weights.subspan(first));
    use(weights.subspan(first, count), first);
  }
}

struct Linears : Function<Linears> {
  static Tensors forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& trained,
                         const c10::intrusive_ptr<SavedWeights>& weights,
                         const std::optional<at::Tensor>& addend) {
    SavedWeights::save(context, weights);
    context->saved_data["passes_on"] = x.requires_grad();
    context->saved_data["adds"] = addend.has_value();
    if (trained.requires_grad()) context->save_for_backward({x});
    Tensors results;
    for_each_joined(weights->all, [&](std::span<const Weight> joined, std::size_t /*first*/) {
      const at::Tensor matrix = joined_values(joined);
      const at::Tensor y = x.new_empty({x.size(0), matrix.size(0)});
      multiply(y, x, matrix.t(), addend.value_or(at::Tensor()));
      std::ranges::move(split_columns(y, joined), std::back_inserter(results));
    });
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    at::Tensor x_gradient;
    const auto go_back = [&](std::span<const Weight> joined, std::size_t first) {
      const at::Tensor gradient = join_columns(std::span(gradients).subspan(first, joined.size()));
      if (context->saved_data["passes_on"].toBool())
        add_matmul(x_gradient, gradient.scalar_type(), gradient, joined_values(joined));
      if (joined.front().sum == nullptr) return;
      at::Tensor sum = joined_sum(joined);
      const bool is_new = !sum.defined();
      add_matmul(sum, at::kFloat, gradient.t(), saved[0], joined.front().is_plain);
      if (is_new) start_sums(joined, sum);
    };
    for_each_joined(SavedWeights::of(context), go_back);
    return {x_gradient, {}, {}, context->saved_data["adds"].toBool() ? gradients[0] : at::Tensor()};
  }
};

Tensors apply_linears(const at::Tensor& x, std::vector<Weight> given,
                      const std::optional<at::Tensor>& addend) {
  const auto weights = c10::make_intrusive<SavedWeights>(std::move(given));
  Tensors results = Linears::apply(x.flatten(0, -2), weights->trained(), weights, addend);
  for (at::Tensor& y : results) y = y.unflatten(0, x.sizes().slice(0, x.dim() - 1));
  return results;
}

struct Embed : Function<Embed> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& table,
                            const at::Tensor& tokens,
                            const c10::intrusive_ptr<SavedWeights>& weights,
                            std::int64_t padding_token) {
    context->saved_data = {{"tokens", tokens.flatten()}, {"padding", padding_token}};
    SavedWeights::save(context, weights);
    return at::embedding(table, tokens);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Weight& table = SavedWeights::of(context).front();
    const at::Tensor tokens = context->saved_data["tokens"].toTensor();
    const at::Tensor is_padding = tokens.eq(context->saved_data["padding"].toInt()).unsqueeze(1);
    at::Tensor& sum = *table.sum;
    if (!sum.defined()) sum = table.values.new_zeros(table.values.sizes(), at::kFloat);
    sum.index_add_(0, tokens,
                   gradients[0].flatten(0, -2).to(at::kFloat).masked_fill(is_padding, 0));
    return Tensors(4);
  }
};

// A GPU's matmuls are several times slower on rows that do not fill whole cache lines.
std::int64_t padded_size(std::int64_t vocab_size, bool on_gpu) {
  constexpr std::int64_t kMultiple = 64;
  return on_gpu ? (vocab_size + kMultiple - 1) / kMultiple * kMultiple : vocab_size;
}

// A GPU's chunks are large, since each adds to the whole FP32 gradient, and whole tiles high.
std::int64_t head_chunk_rows(std::int64_t rows, std::int64_t vocab_size, bool on_gpu) {
  constexpr std::int64_t kFewestForAFastMatmul = 256;
  const std::int64_t most = (std::int64_t{1} << (on_gpu ? 29 : 22)) / vocab_size;
  return std::min(
      rows,
      std::max(kFewestForAFastMatmul,
               on_gpu ? static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(most)))
                      : most));
}

// The summed loss of a chunk of logits, which in `training` become its gradient.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, bool training,
                         bool is_plain) {
  if (!is_plain) {
    const at::Tensor losses = logits.new_empty({logits.size(0)}, at::kFloat);
    run_row_op(logits, [&]<typename T>(T) {
      return CrossEntropyOp<T>{logits.size(0),
                               logits.size(1),
                               logits.stride(0),
                               logits.data_ptr<T>(),
                               targets.const_data_ptr<std::int64_t>(),
                               training,
                               losses.data_ptr<float>()};
    });
    return losses.sum();
  }
  const at::Tensor logs = logits.log_softmax(1, at::kFloat);
  at::Tensor loss = at::nll_loss(logs, targets, {}, at::Reduction::Sum, kNoTarget);
  if (!training) return loss;
  const at::Tensor places = targets.clamp_min(0).unsqueeze(1);
  logs.exp_();
  logs.scatter_(1, places, logs.gather(1, places).sub_(1));
  logits.copy_(logs).masked_fill_(targets.lt(0).unsqueeze(1), 0);
  return loss;
}

struct HeadLoss : Function<HeadLoss> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            at::Tensor* sum, const at::Tensor& targets, bool training,
                            bool is_plain) {
    const std::int64_t vocab_size = weight.size(0);
    const std::int64_t padding = padded_size(vocab_size, x.is_cuda()) - vocab_size;
    const at::Tensor padded =
        padding > 0 ? at::constant_pad_nd(weight, {0, 0, 0, padding}) : weight;
    const std::int64_t rows = head_chunk_rows(x.size(0), vocab_size, x.is_cuda());
    const at::Tensor chunk = x.new_empty({rows, padded.size(0)});
    const at::Tensor x_gradient = x.new_empty(x.sizes());
    at::Tensor padded_sum;
    at::Tensor loss = x.new_zeros({}, at::kFloat);
    for (std::int64_t top = 0; top < x.size(0); top += rows) {
      const at::Tensor part = x.slice(0, top, top + rows);
      // The padding's logits are zeros, which are also their gradient.
      const at::Tensor logits = chunk.slice(0, 0, part.size(0));
      multiply(logits, part, padded.t(), {});
      loss.add_(cross_entropy(logits.slice(1, 0, vocab_size), targets.slice(0, top, top + rows),
                              training, is_plain));
      if (!training) continue;
      multiply(x_gradient.slice(0, top, top + rows), logits, padded, {});
      if (sum != nullptr)
        add_matmul(padding > 0 ? padded_sum : *sum, at::kFloat, logits.t(), part, is_plain);
    }
    if (padded_sum.defined()) {
      const at::Tensor term = padded_sum.slice(0, 0, vocab_size);
      *sum = sum->defined() ? sum->add_(term) : term;
    }
    context->saved_data["x"] = x_gradient;
    return loss;
  }

  static Tensors backward(AutogradContext* context, const Tensors& /*one*/) {
    return {std::move(context->saved_data["x"]).toTensor(), {}, {}, {}, {}, {}};
  }
};

}  // namespace

Tensors linears(const at::Tensor& x, std::vector<Weight> weights) {
  return apply_linears(x, std::move(weights), std::nullopt);
}

at::Tensor linear(const at::Tensor& x, const Weight& weight, const at::Tensor& addend) {
  if (!addend.defined()) return linears(x, {weight}).front();
  if (addend.dim() > 1)
    return apply_linears(x, {weight}, addend.contiguous().flatten(0, -2)).front();
  // cuBLAS adds a bias as it stores the product, but only one that comes as a vector.
  return apply_linears(x, {weight},
                       x.is_cuda() ? addend : addend.expand({x.numel() / x.size(-1), -1}))
      .front();
}

at::Tensor embed(const at::Tensor& tokens, const Weight& table, std::int64_t padding_token) {
  return Embed::apply(table.values, tokens, c10::make_intrusive<SavedWeights>(std::vector{table}),
                      padding_token);
}

at::Tensor head_loss(const at::Tensor& x, const Weight& weight, const at::Tensor& targets) {
  return HeadLoss::apply(x, weight.values, weight.sum, targets.contiguous(),
                         at::GradMode::is_enabled(), weight.is_plain);
}

std::int64_t head_loss_bytes(std::int64_t rows, std::int64_t vocab_size, std::int64_t width,
                             std::int64_t element_bytes, bool on_gpu, bool is_plain) {
  // Without the row kernel, a chunk also has its log-probabilities, and a copy that they come from.
  const std::int64_t per_logit = element_bytes + (is_plain ? 2 * 4 : 0);
  // A padded weight has a gradient of its own, and a plain BF16 matmul rounds its term first.
  const std::int64_t per_weight =
      (padded_size(vocab_size, on_gpu) > vocab_size ? element_bytes + 4 : 0) +
      (is_plain && element_bytes == 2 ? 2 : 0);
  return head_chunk_rows(rows, vocab_size, on_gpu) * vocab_size * per_logit +
         (vocab_size * per_weight + rows * element_bytes) * width;
}

}  // namespace muond::ops
