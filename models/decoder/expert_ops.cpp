#include "models/decoder/expert_ops.h"

#include <ATen/ops/_grouped_mm.h>

#include "models/decoder/joined.h"
#include "models/decoder/saved_weights.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using Tensors = std::vector<at::Tensor>;

// [experts, outputs, inputs]
at::Tensor stack_of(std::span<const Weight> weights, const at::Tensor& ends) {
  return joined_values(weights).unflatten(0, {ends.numel(), -1});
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
    return split_columns(at::_grouped_mm(x, stack_of(all, ends).mT(), ends),
                         all.first(all.size() / ends.numel()));
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& ends = saved[0];
    const std::span<const Weight> weights = SavedWeights::of(context);
    const at::Tensor gradient = join_columns(gradients).contiguous();
    Tensors results(5);
    if (context->saved_data["passes_on"].toBool())
      results[0] = at::_grouped_mm(gradient, stack_of(weights, ends), ends);
    if (weights.front().sum == nullptr) return results;

    // On some cards an expert without rows is left with whatever the memory held (pytorch#172439).
    const at::Tensor term =
        at::_grouped_mm(gradient.t(), saved[2], ends).masked_fill_(saved[1], 0).flatten(0, 1);
    if (const at::Tensor sum = joined_sum(weights); sum.defined()) {
      sum.add_(term);
    } else {
      start_sums(weights, term.to(at::kFloat));
    }
    return results;
  }
};

struct PermuteRows : Function<PermuteRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& order,
                            const at::Tensor& inverse) {
    const std::int64_t copies = order.numel() / x.size(0);
    context->saved_data["copies"] = copies;
    context->save_for_backward({inverse});
    return x.index_select(0, copies > 1 ? order.div(copies, "floor") : order);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const std::int64_t copies = context->saved_data["copies"].toInt();
    const at::Tensor rows = gradients[0].index_select(0, context->get_saved_variables()[0]);
    return {copies > 1 ? rows.unflatten(0, {-1, copies}).sum(1) : rows, {}, {}};
  }
};

}  // namespace

Groups::Groups(const at::Tensor& counts)
    : ends(counts.cumsum(0, at::kInt)), is_empty(counts.eq(0).view({-1, 1, 1})) {}

Tensors grouped_linears(const at::Tensor& x, std::vector<Weight> weights, const Groups& groups) {
  TORCH_CHECK(count_joined(weights) == weights.size(), "the experts' weights are not joined");
  const auto saved = c10::make_intrusive<SavedWeights>(std::move(weights));
  return GroupedLinears::apply(x.contiguous(), saved->trained(), saved, groups.ends,
                               groups.is_empty);
}

at::Tensor permute_rows(const at::Tensor& x, const at::Tensor& order, const at::Tensor& inverse) {
  return PermuteRows::apply(x, order, inverse);
}

}  // namespace muond::ops
