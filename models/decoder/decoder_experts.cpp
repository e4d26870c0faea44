// The part of Decoder that routes tokens through a layer's experts.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "models/decoder/decoder.h"
#include "models/decoder/expert_exchange.h"

namespace muond {

Decoder::Choice Decoder::choose_by_softmax(int router, const at::Tensor& tokens,
                                           LayerOutput& output) const {
  const at::Tensor probabilities = ops::linear(tokens, matrix(router)).softmax(1, at::kFloat);
  auto [shares, chosen] = probabilities.topk(spec_.experts_per_token, 1);
  if (spec_.normalizes_shares) shares = shares.div(shares.sum(1, /*keepdim=*/true));
  output.router_probabilities = probabilities.sum(0);
  return {shares, chosen};
}

// The bias decides which experts are chosen, and has no part in their weights.
Decoder::Choice Decoder::choose_with_bias(int router, const at::Tensor& bias,
                                          const at::Tensor& tokens) const {
  // In BF16, the scores would be coarser than the bias's steps.
  const at::Tensor scores = (tokens.scalar_type() == at::kFloat
                                 ? ops::linear(tokens, matrix(router))
                                 : tokens.to(at::kFloat).mm(weights_[router].to(at::kFloat).t()))
                                .sigmoid();
  at::Tensor biased = scores.detach().add(bias);
  if (spec_.groups_per_token < spec_.groups) {
    const at::Tensor by_group = biased.unflatten(1, {spec_.groups, -1});
    const at::Tensor best =
        std::get<1>(std::get<0>(by_group.topk(2, 2)).sum(2).topk(spec_.groups_per_token, 1));
    const at::Tensor is_left_out =
        best.unsqueeze(2).ne(at::arange(spec_.groups, best.options())).all(1);
    biased = by_group.masked_fill(is_left_out.unsqueeze(2), -INFINITY).flatten(1);
  }
  const at::Tensor chosen = std::get<1>(biased.topk(spec_.experts_per_token, 1));
  at::Tensor shares = scores.gather(1, chosen);
  constexpr double kLeastSum = 1e-20;
  if (spec_.normalizes_shares) shares = shares.div(shares.sum(1, /*keepdim=*/true).add(kLeastSum));
  return {shares.mul(spec_.share_factor), chosen};
}

at::Tensor Decoder::experts(const DecoderLayout::Layer& layer, const at::Tensor& x,
                            LayerOutput& output) const {
  const at::Tensor tokens = x.flatten(0, 1);
  const int router = layer.router.value_or(0);
  const auto [shares, chosen] =
      layer.router_bias ? choose_with_bias(router, router_biases_[*layer.router_bias], tokens)
                        : choose_by_softmax(router, tokens, output);
  output.router_counts =
      chosen.reshape({-1, 1}).eq(at::arange(spec_.experts, chosen.options())).sum(0);

  const ops::Sorting sorting(chosen);
  at::Tensor routed;
  if (has_stacked_experts(layer)) {
    routed = ops::mix_rows(
        through_experts(layer, ops::spread_rows(tokens, sorting), output.router_counts), shares,
        sorting);
  } else {
    routed = through_experts(layer, tokens.index_select(0, sorting.tokens), output.router_counts)
                 .index_select(0, sorting.places.flatten())
                 .unflatten(0, shares.sizes())
                 .mul(shares.to(x.scalar_type()).unsqueeze(2))
                 .sum(1);
  }
  routed = routed.view_as(x);
  return layer.shared ? add_linear(routed, layer.shared->down, activations(*layer.shared, x))
                      : routed;
}

at::Tensor Decoder::serve_experts(int index) const {
  const at::Tensor rows = weights_.front().new_empty({0, spec_.hidden_size});
  return through_experts(layout_.layers[index], rows, rows.new_zeros({spec_.experts}, at::kLong));
}

// Each rank's rows are products of their own, with their own lane's sums, so they have the bits
// that they would have at home.
at::Tensor Decoder::through_experts(const DecoderLayout::Layer& layer, const at::Tensor& rows,
                                    const at::Tensor& counts) const {
  const bool is_stacked = has_stacked_experts(layer);
  if (group_ == nullptr) {
    return is_stacked ? experts_at_once(layer, 0, rows, counts)
                      : experts_in_turn(layer, 0, rows, counts.cpu());
  }
  const auto exchange = c10::make_intrusive<ExpertExchange>(*group_, counts);
  std::vector<at::Tensor> parts = exchange->send_out(rows, anchor_);
  const int first = group_->places().first_at(group_->comm().rank());
  Decoder guest = *this;
  for (int place = 0; place < std::ssize(parts); ++place) {
    const at::Tensor on_host = exchange->counts_on_host(place);
    if (on_host.numel() == 0 || !exchange->has_tokens(place)) continue;
    guest.sums_ = group_->sums_of(place);
    const at::Tensor given = exchange->watched(parts[place], place);
    parts[place] =
        is_stacked ? guest.experts_at_once(layer, first, given, exchange->counts_on_device(place))
                   : guest.experts_in_turn(layer, first, given, on_host);
  }
  return exchange->bring_back(parts);
}

bool Decoder::has_stacked_experts(const DecoderLayout::Layer& layer) const {
  if (weights_.front().is_cpu() || spec_.has_plain_kernels ||
      weights_.front().scalar_type() != at::kBFloat16 || layer.stacks.empty())
    return false;
  const auto is_joined = [&](const std::vector<int>& stack) {
    return stack.size() < 2 || is_joined_[stack.front()] != 0;
  };
  return std::ranges::all_of(layer.stacks, [&](const DecoderLayout::Stack& stack) {
    return is_joined(stack.weights) && std::ranges::all_of(stack.lora_a, is_joined) &&
           std::ranges::all_of(stack.lora_b, is_joined);
  });
}

// An expert without tokens still runs, on no rows, so that its gradient is zero and not absent.
at::Tensor Decoder::experts_in_turn(const DecoderLayout::Layer& layer, int first,
                                    const at::Tensor& rows,
                                    const at::Tensor& counts_on_host) const {
  std::vector<at::Tensor> parts =
      rows.split_with_sizes({counts_on_host.const_data_ptr<std::int64_t>(),
                             static_cast<std::size_t>(counts_on_host.numel())});
  for (int expert = first; at::Tensor& part : parts) {
    const DecoderLayout::Mlp& mlp = layer.mlps[expert++];
    part = linears({&mlp.down, 1}, activations(mlp, part)).front();
  }
  return at::cat(parts);
}

at::Tensor Decoder::experts_at_once(const DecoderLayout::Layer& layer, int first,
                                    const at::Tensor& rows, const at::Tensor& counts) const {
  const ops::Groups groups(counts);
  const auto multiply = [&](const at::Tensor& x, const std::vector<int>& stack) {
    const std::int64_t each = std::ssize(stack) / spec_.experts;
    const auto start = stack.begin() + first * each;
    return ops::grouped_linears(x, matrices({start, start + counts.numel() * each}), groups);
  };
  const auto project = [&](const DecoderLayout::Stack& stack, const at::Tensor& x) {
    std::vector<at::Tensor> results = multiply(x, stack.weights);
    for (std::size_t part = 0; part < results.size(); ++part) {
      if (stack.lora_a[part].empty()) continue;
      const at::Tensor narrow = multiply(dropout(x, spec_.lora->dropout), stack.lora_a[part])[0];
      results[part] =
          results[part].add(multiply(narrow.mul(layout_.lora_scale()), stack.lora_b[part])[0]);
    }
    return results;
  };
  const std::vector<at::Tensor> gate_and_up = project(layer.stacks[0], rows);
  return project(layer.stacks[1], gated(gate_and_up[0], gate_and_up[1]))[0];
}

}  // namespace muond
