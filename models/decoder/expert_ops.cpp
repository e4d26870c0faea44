#include "models/decoder/expert_ops.h"

#include <ATen/ops/_grouped_mm.h>

#include "models/decoder/joined.h"
#include "models/decoder/kernels/row_kernels.h"
#include "models/decoder/saved_weights.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using Tensors = std::vector<at::Tensor>;
using Bf16 = at::BFloat16;

// [experts, outputs, inputs]
at::Tensor stack_of(std::span<const Weight> weights, const at::Tensor& ends) {
  return joined_values(weights).unflatten(0, {ends.numel(), -1});
}

// With experts across ranks, a rank may get no rows at all, and then launches nothing.
at::Tensor rows_by_stack(const at::Tensor& x, const at::Tensor& stack, const at::Tensor& ends) {
  return x.size(0) > 0 ? at::_grouped_mm(x, stack, ends) : x.new_empty({0, stack.size(2)});
}

struct GroupedLinears : Function<GroupedLinears> {
  static Tensors forward(AutogradContext* context, const at::Tensor& x,
                         const at::Tensor& /*trained*/,
                         const c10::intrusive_ptr<SavedWeights>& weights, const at::Tensor& ends,
                         const at::Tensor& is_empty) {
    SavedWeights::save(context, weights);
    context->saved_data["passes_on"] = x.requires_grad();
    const std::span<const Weight> all = weights->all;
    context->save_for_backward({ends, is_empty, all.front().sum != nullptr ? x : at::Tensor()});
    return split_columns(rows_by_stack(x, stack_of(all, ends).mT(), ends),
                         all.first(all.size() / ends.numel()));
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& ends = saved[0];
    const std::span<const Weight> weights = SavedWeights::of(context);
    const at::Tensor gradient = join_columns(gradients).contiguous();
    Tensors results(5);
    if (context->saved_data["passes_on"].toBool())
      results[0] = rows_by_stack(gradient, stack_of(weights, ends), ends);
    if (weights.front().sum == nullptr) return results;

    // On some cards an expert without rows is left with whatever the memory held (pytorch#172439).
    const at::Tensor term = gradient.size(0) > 0
                                ? at::_grouped_mm(gradient.t(), saved[2], ends).contiguous()
                                : gradient.new_empty(stack_of(weights, ends).sizes());
    at::Tensor sum = joined_sum(weights);
    const bool is_new = !sum.defined();
    if (is_new) sum = term.new_empty({term.size(0) * term.size(1), term.size(2)}, at::kFloat);
    run_rows(
        AddByExpertOp<Bf16>{sum.size(0), sum.size(1), term.size(1), term.const_data_ptr<Bf16>(),
                            saved[1].const_data_ptr<bool>(), is_new, sum.data_ptr<float>()},
        sum.device());
    if (is_new) start_sums(weights, sum);
    return results;
  }
};

// Null `shares` are all 1.
at::Tensor mixed(const at::Tensor& rows, const at::Tensor& places, const float* shares) {
  at::Tensor y = rows.new_empty({places.size(0), rows.size(1)});
  run_rows(MixOp<Bf16>{y.size(0), y.size(1), places.size(1), rows.const_data_ptr<Bf16>(),
                       places.const_data_ptr<std::int64_t>(), shares, y.data_ptr<Bf16>()},
           y.device());
  return y;
}

struct Spread : Function<Spread> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& tokens,
                            const at::Tensor& places) {
    context->save_for_backward({places});
    return x.index_select(0, tokens);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {mixed(gradients[0].contiguous(), context->get_saved_variables()[0], nullptr), {}, {}};
  }
};

struct Mix : Function<Mix> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& shares, const at::Tensor& places) {
    context->save_for_backward({rows, shares, places});
    return mixed(rows, places, shares.const_data_ptr<float>());
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& rows = saved[0];
    const at::Tensor& shares = saved[1];
    const at::Tensor passed = gradients[0].contiguous();
    const at::Tensor of_shares = shares.new_empty(shares.sizes());
    run_rows(
        MixBackwardOp<Bf16>{rows.size(0), rows.size(1), shares.size(1), rows.data_ptr<Bf16>(),
                            saved[2].const_data_ptr<std::int64_t>(), shares.const_data_ptr<float>(),
                            passed.const_data_ptr<Bf16>(), of_shares.data_ptr<float>()},
        rows.device());
    return {rows.detach(), of_shares, {}};
  }
};

}  // namespace

// A radix sort takes a pass for each byte of its keys.
Sorting::Sorting(const at::Tensor& chosen) {
  const at::Tensor order = chosen.flatten().to(at::kInt).argsort(/*stable=*/true, 0);
  tokens = order.div(chosen.size(1), "floor");
  places = order.to(at::kInt).argsort().view(chosen.sizes());
}

Groups::Groups(const at::Tensor& counts)
    : ends(counts.cumsum(0, at::kInt)), is_empty(counts.eq(0)) {}

Tensors grouped_linears(const at::Tensor& x, std::vector<Weight> weights, const Groups& groups) {
  TORCH_CHECK(count_joined(weights) == weights.size(), "the experts' weights are not joined");
  const auto saved = c10::make_intrusive<SavedWeights>(std::move(weights));
  return GroupedLinears::apply(x.contiguous(), saved->trained(), saved, groups.ends,
                               groups.is_empty);
}

at::Tensor spread_rows(const at::Tensor& x, const Sorting& sorting) {
  return Spread::apply(x, sorting.tokens, sorting.places);
}

at::Tensor mix_rows(const at::Tensor& rows, const at::Tensor& shares, const Sorting& sorting) {
  return Mix::apply(rows.contiguous(), shares.to(at::kFloat).contiguous(), sorting.places);
}

}  // namespace muond::ops
