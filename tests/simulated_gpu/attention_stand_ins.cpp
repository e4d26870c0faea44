// CUDA's flash and memory-efficient attention, from the definition.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/repeat_interleave.h>

#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/stand_ins.h"

namespace simulated_gpu {
namespace {

using torch::jit::Stack;

constexpr std::int64_t kWidestFlashHead = 256;

// How the operators of one family name and lay out their arguments.
struct Convention {
  bool is_flash;
  // [batch, heads, length, n]. Otherwise the length comes before the heads.
  bool has_heads_first;
  const char* bias;
  const char* starts;
  const char* longest;
  const char* upstream;
  const char* seed;
};

constexpr Convention kFlash{true, false, "", "cum_seq_q", "max_q", "grad_out", "rng_state"};
constexpr Convention kEfficient{false,          false,       "bias",       "cu_seqlens_q",
                                "max_seqlen_q", "grad_out_", "philox_seed"};
constexpr Convention kFlashSdpa{true, true, "", "", "", "grad_out", "philox_seed"};
constexpr Convention kEfficientSdpa{false, true, "attn_bias", "", "", "grad_out_", "philox_seed"};

class Attention {
 public:
  Attention(const Call& call, const Convention& names)
      : call_(call),
        names_(names),
        type_(call.tensor("query").scalar_type()),
        is_flat_(call.tensor("query").dim() == 3),
        queries_(read("query")),
        keys_(read("key")),
        values_(read("value")),
        group_(queries_.size(1) / keys_.size(1)),
        scale_(call["scale"].toOptional<double>().value_or(1 / std::sqrt(queries_.size(3)))),
        dropout_(call["dropout_p"].toDouble()) {
    const bool fits = names.is_flash
                          ? at::isReducedFloatingType(type_) && queries_.size(3) % 8 == 0 &&
                                queries_.size(3) <= kWidestFlashHead
                          : type_ != at::kDouble && group_ == 1;
    if (!fits) fault(call.name(), " has no kernel for ", type_, " heads of ", queries_.sizes());
    keys_ = keys_.repeat_interleave(group_, 1);
    values_ = values_.repeat_interleave(group_, 1);
    // A kernel skips what a causal mask hides.
    const std::int64_t matmuls = call["out"].isNone() ? 2 : 5;
    count(Counted::kFlops, "attention", matmuls * queries_.numel() * keys_.size(2));
  }

  // The output, and the log of each softmax's sum.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& seed) const {
    const at::Tensor scores = logits();
    return {as_given(scores.softmax(3).mul(kept(scores, seed)).matmul(values_)),
            scores.logsumexp(3)};
  }

  // The gradients of the queries, the keys, the values and the bias.
  [[nodiscard]] Stack backward() const {
    const at::Tensor upstream = read(names_.upstream);
    const at::Tensor weights = logits().sub(call_.tensor("logsumexp").unsqueeze(3)).exp();
    const at::Tensor factors = kept(weights, call_.tensor(names_.seed));
    const at::Tensor of_weights = upstream.matmul(values_.mT()).mul(factors);
    const at::Tensor of_logits =
        weights.mul(of_weights.sub(upstream.mul(read("out")).sum(3, true)));
    const auto by_key_head = [&](const at::Tensor& gradient) {
      return as_given(gradient.unflatten(1, {-1, group_}).sum(2));
    };
    Stack gradients{as_given(of_logits.matmul(keys_).mul(scale_)),
                    by_key_head(of_logits.mT().matmul(queries_).mul(scale_)),
                    by_key_head(weights.mul(factors).mT().matmul(upstream))};
    if (!names_.is_flash)
      gradients.emplace_back(call_.tensor(names_.bias).defined() ? of_logits.to(type_)
                                                                 : at::Tensor());
    return gradients;
  }

 private:
  // As [batch, heads, length, n] in FP32. The kernels load 16 bytes at a time.
  [[nodiscard]] at::Tensor read(const char* name) const {
    const at::Tensor given = call_.tensor(name);
    auto starts = reinterpret_cast<std::uintptr_t>(given.const_data_ptr());
    for (std::int64_t axis = 0; axis + 1 < given.dim(); ++axis)
      starts |= given.size(axis) > 1 ? given.stride(axis) * given.element_size() : 0;
    const bool is_copied_first = std::string_view(name) == names_.upstream;
    if (given.scalar_type() != type_ ||
        (!is_copied_first && (given.stride(-1) != 1 || starts % 16 != 0)))
      fault(call_.name(), " got `", name, "` of ", given.dtype(), " with strides ",
            given.strides());
    const at::Tensor batched = widened(is_flat_ ? given.unsqueeze(0) : given);
    return names_.has_heads_first ? batched : batched.transpose(1, 2);
  }

  [[nodiscard]] at::Tensor as_given(const at::Tensor& result) const {
    const at::Tensor by_position = result.transpose(1, 2).to(type_).contiguous();
    if (names_.has_heads_first) return by_position.transpose(1, 2);
    return is_flat_ ? by_position[0] : by_position;
  }

  [[nodiscard]] at::Tensor logits() const {
    at::Tensor all = queries_.matmul(keys_.mT()).mul(scale_);
    if (const at::Tensor bias = call_.tensor(names_.bias); bias.defined()) all.add_(bias);
    return all.masked_fill_(visible().logical_not(), -INFINITY);
  }

  // [queries, keys]
  [[nodiscard]] at::Tensor visible() const {
    const auto number = [&](const char* name) { return call_[name].toOptional<std::int64_t>(); };
    at::Tensor seen = at::ones({queries_.size(2), keys_.size(2)}, at::kBool);
    const bool is_causal = call_["is_causal"].toOptional<bool>().value_or(false);
    if (is_causal || number("custom_mask_type") == 1) seen.tril_();
    // Flash attention counts the keys before a query's own, and the other counts that one too.
    if (number("window_size_left") >= 0) seen.triu_(-*number("window_size_left"));
    if (number("window_size") > 0) seen.triu_(1 - *number("window_size"));

    const at::Tensor starts = call_.tensor(names_.starts);
    if (!starts.defined() && !is_flat_) return seen;
    if (!starts.defined() || starts.scalar_type() != at::kInt || is_flat_ != names_.is_flash ||
        queries_.size(0) != 1 || starts[-1].item<std::int64_t>() != queries_.size(2) ||
        starts.diff().max().item<std::int64_t>() > number(names_.longest))
      fault(call_.name(), " got sequence starts that do not fit its other arguments");
    const at::Tensor sequence = at::repeat_interleave(starts.diff());
    return seen.logical_and_(sequence.eq(sequence.unsqueeze(1)));
  }

  // Dropout's factor for each weight.
  [[nodiscard]] at::Tensor kept(const at::Tensor& weights, const at::Tensor& seed) const {
    if (dropout_ == 0) return at::ones({});
    return at::empty(weights.sizes())
        .bernoulli_(1 - dropout_, at::detail::createCPUGenerator(seed.item<std::int64_t>()))
        .div_(1 - dropout_);
  }

  const Call& call_;
  const Convention& names_;
  at::ScalarType type_;
  // Flash attention takes packed sequences without a batch's axis.
  bool is_flat_;
  at::Tensor queries_;
  at::Tensor keys_;
  at::Tensor values_;
  std::int64_t group_;
  double scale_;
  double dropout_;
};

template <const Convention& kNames>
Stack forward(const Call& call) {
  const bool draws = call["dropout_p"].toDouble() > 0;
  const at::Tensor seed = draws ? at::randint(1 << 30, {}, at::kLong) : at::ones({}, at::kLong);
  const auto [output, log_sums] = Attention(call, kNames).forward(seed);
  const at::Tensor unused = at::empty({0});
  if (!kNames.is_flash && kNames.has_heads_first) return {output, log_sums, seed, unused};
  if (!kNames.is_flash) return {output, log_sums, seed, unused, output.size(1), output.size(1)};
  if (!kNames.has_heads_first) return {output, log_sums, seed, unused, unused};
  return {output,         log_sums, at::Tensor(), at::Tensor(), output.size(2),
          output.size(2), seed,     unused,       unused};
}

template <const Convention& kNames>
Stack backward(const Call& call) {
  return Attention(call, kNames).backward();
}

// What `scaled_dot_product_attention` chooses on a GPU when it may not take cuDNN's.
std::int64_t choose_backend(const at::Tensor& queries, const at::Tensor& keys,
                            const at::Tensor& /*values*/, const std::optional<at::Tensor>& mask,
                            double /*dropout*/, bool is_causal, std::optional<double> /*scale*/,
                            bool /*has_groups*/) {
  at::SDPBackend backend = at::SDPBackend::math;
  if (queries.dim() != 4 || queries.scalar_type() == at::kDouble || queries.stride(-1) != 1 ||
      keys.stride(-1) != 1)
    return static_cast<std::int64_t>(backend);
  if (queries.size(1) == keys.size(1) && queries.size(3) * queries.element_size() % 16 == 0)
    backend = at::SDPBackend::efficient_attention;
  if (at::isReducedFloatingType(queries.scalar_type()) && !mask &&
      queries.size(3) <= kWidestFlashHead && (!is_causal || queries.size(2) == keys.size(2)))
    backend = at::SDPBackend::flash_attention;
  return static_cast<std::int64_t>(backend);
}

[[gnu::constructor]] void register_choice() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_backend);
}

}  // namespace

StandIns attention_stand_ins() {
  return {{"_flash_attention_forward", forward<kFlash>},
          {"_flash_attention_backward", backward<kFlash>},
          {"_efficient_attention_forward", forward<kEfficient>},
          {"_efficient_attention_backward", backward<kEfficient>},
          {"_scaled_dot_product_flash_attention", forward<kFlashSdpa>},
          {"_scaled_dot_product_flash_attention_backward", backward<kFlashSdpa>},
          {"_scaled_dot_product_efficient_attention", forward<kEfficientSdpa>},
          {"_scaled_dot_product_efficient_attention_backward", backward<kEfficientSdpa>}};
}

}  // namespace simulated_gpu
