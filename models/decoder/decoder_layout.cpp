#include "models/decoder/decoder_layout.h"

#include <ATen/core/functional.h>
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/base/fail.h"
#include "models/decoder/expert_ops.h"

namespace muond {

using Kind = DecoderLayout::Start::Kind;

namespace {

bool is_in_module(const std::string& parameter, const std::string& module) {
  return fnmatch(("*." + module + ".*").c_str(), ("." + parameter).c_str(), 0) == 0;
}

}  // namespace

DecoderLayout::DecoderLayout(DecoderSpec given)
    : spec(std::move(given)), target_is_used_(spec.lora ? spec.lora->targets.size() : 0) {
  const DecoderSpec::Names& names = spec.names;
  const std::int64_t width = spec.hidden_size;
  stages.emplace_back();
  embedding =
      declare_normal(names.embedding + ".weight", {spec.vocab_size, width}, Role::kEmbedding);
  if (!spec.is_rotary())
    positions =
        declare_normal(names.positions + ".weight", {spec.max_positions, width}, Role::kEmbedding);
  for (int index = 0; index < spec.layers; ++index) {
    stages.emplace_back();
    layers.push_back(declare_layer(index));
  }
  stages.emplace_back();
  final_norm = declare_norm(names.final_norm, width);
  if (spec.ties_embeddings) {
    head = stages.back().emplace_back(embedding);
    parameters[head].aliases.push_back(names.head + ".weight");
    if (trains_in_full(names.head + ".weight")) parameters[head].frozen = false;
  } else {
    head = declare_normal(names.head + ".weight", {spec.vocab_size, width}, Role::kHead);
  }
  for (std::size_t index = 0; index < target_is_used_.size(); ++index) {
    if (target_is_used_[index]) continue;
    refuse_key("model.lora.targets",
               "{} is the end of no hidden linear layer's name, such as {} or {}",
               spec.lora->targets[index], names.qkv.front(), names.up);
  }
  if (!spec.lora) return;
  for (const std::string& module : spec.lora->modules_to_save) {
    const auto is_in_it = [&](const ParameterSpec& own) { return is_in_module(own.name, module); };
    if (std::ranges::none_of(parameters, is_in_it) &&
        !is_in_module(names.head + ".weight", module)) {
      refuse_key("model.lora.modules_to_save", "{} is the end of no module's name, such as {}",
                 module, names.head);
    }
  }
}

bool DecoderLayout::trains_in_full(const std::string& parameter) const {
  return !spec.lora ||
         std::ranges::any_of(spec.lora->modules_to_save, std::bind_front(is_in_module, parameter));
}

int DecoderLayout::declare(std::string name, std::vector<std::int64_t> shape, Role role,
                           Start start) {
  const bool is_frozen = !start.is_adapter && !trains_in_full(name);
  parameters.push_back(
      {.name = std::move(name), .shape = std::move(shape), .role = role, .frozen = is_frozen});
  starts.push_back(start);
  experts.push_back(-1);
  return stages.back().emplace_back(static_cast<int>(parameters.size()) - 1);
}

int DecoderLayout::declare_normal(std::string name, std::vector<std::int64_t> shape, Role role) {
  return declare(std::move(name), std::move(shape), role, {Kind::kNormal, spec.initializer_range});
}

DecoderLayout::Norm DecoderLayout::declare_norm(const std::string& name, std::int64_t width) {
  Norm norm{declare(name + ".weight", {width}, Role::kNorm, {Kind::kConstant, 1})};
  if (spec.norm_has_bias) norm.bias = declare(name + ".bias", {width}, Role::kBias, {});
  return norm;
}

bool DecoderLayout::is_lora_target(const std::string& module) {
  if (!spec.lora) return false;
  bool matches = spec.lora->targets.empty();
  for (int index = 0; const std::string& target : spec.lora->targets) {
    if (fnmatch(("*." + target).c_str(), ("." + module).c_str(), 0) == 0) {
      target_is_used_[index] = matches = true;
    }
    ++index;
  }
  return matches;
}

DecoderLayout::Linear DecoderLayout::declare_linear(const std::string& name, std::int64_t outputs,
                                                    std::int64_t inputs, bool bias,
                                                    const std::vector<std::int64_t>& blocks) {
  Linear linear{declare_normal(name + ".weight", {outputs, inputs}, Role::kHidden)};
  parameters.back().blocks = blocks;
  starts.back().is_stored_transposed = spec.is_stored_transposed;
  if (bias) linear.bias = declare(name + ".bias", {outputs}, Role::kBias, {});
  if (!is_lora_target(name) || trains_in_full(name + ".weight")) return linear;

  const std::int64_t rank = spec.lora->rank;
  linear.lora_a = declare(name + ".lora_A.weight", {rank, inputs}, Role::kHidden,
                          {Kind::kUniform, 1 / std::sqrt(static_cast<double>(inputs)), true});
  linear.lora_b =
      declare(name + ".lora_B.weight", {outputs, rank}, Role::kHidden, {.is_adapter = true});
  parameters.back().blocks = blocks;
  adapted.push_back(linear);
  return linear;
}

DecoderLayout::Mlp DecoderLayout::declare_mlp(const std::string& name, std::int64_t inner) {
  Mlp mlp;
  if (spec.is_gated())
    mlp.gate = declare_linear(name + "." + spec.names.gate, inner, spec.hidden_size, spec.mlp_bias);
  mlp.up = declare_linear(name + "." + spec.names.up, inner, spec.hidden_size, spec.mlp_bias);
  mlp.down = declare_linear(name + "." + spec.names.down, spec.hidden_size, inner, spec.mlp_bias);
  return mlp;
}

void DecoderLayout::set_head_size(const Linear& linear, std::int64_t rows) {
  parameters[linear.weight].head_size = rows;
  if (linear.lora_b) parameters[*linear.lora_b].head_size = rows;
}

void DecoderLayout::declare_heads(const std::string& name, Layer& layer) {
  const DecoderSpec::Names& names = spec.names;
  const std::int64_t width = spec.hidden_size;
  const std::int64_t queries = spec.heads * spec.head_dim;
  const std::int64_t keys = spec.key_heads * spec.head_dim;
  const std::vector<std::int64_t> parts{queries, keys, keys};
  if (names.qkv.size() == 1) {
    layer.qkv = {
        declare_linear(name + names.qkv[0], queries + 2 * keys, width, spec.qkv_bias, parts)};
  } else {
    for (std::size_t part = 0; part < parts.size(); ++part)
      layer.qkv.push_back(
          declare_linear(name + names.qkv.at(part), parts[part], width, spec.qkv_bias));
  }
  for (const Linear& projection : layer.qkv) set_head_size(projection, spec.head_dim);
  if (!names.query_norm.empty())
    layer.query_norm = declare_norm(name + names.query_norm, spec.head_dim);
  if (!names.key_norm.empty()) layer.key_norm = declare_norm(name + names.key_norm, spec.head_dim);
}

void DecoderLayout::declare_latent_heads(const std::string& name, const DecoderSpec::Latent& sizes,
                                         Layer& layer) {
  const DecoderSpec::Names::Latent& names = spec.names.latent;
  const auto to_heads = [&](const std::string& own, std::int64_t head, std::int64_t inputs) {
    const Linear linear = declare_linear(name + own, spec.heads * head, inputs, /*bias=*/false);
    set_head_size(linear, head);
    return linear;
  };
  const auto to_latent = [&](const std::string& own, std::int64_t outputs) {
    return declare_linear(name + own, outputs, spec.hidden_size, spec.qkv_bias);
  };
  Latent& latent = layer.latent.emplace();
  if (sizes.query_rank == 0) {
    layer.qkv = {to_heads(spec.names.qkv.front(), sizes.plain + sizes.rotary, spec.hidden_size)};
  } else {
    layer.qkv = {to_latent(names.query_down, sizes.query_rank)};
    latent.query_norm = declare_norm(name + names.query_norm, sizes.query_rank);
    latent.query_up = to_heads(names.query_up, sizes.plain + sizes.rotary, sizes.query_rank);
  }
  layer.qkv.push_back(to_latent(names.down, sizes.rank + sizes.rotary));
  latent.norm = declare_norm(name + names.norm, sizes.rank);
  latent.up = to_heads(names.up, sizes.plain + sizes.values, sizes.rank);
}

void DecoderLayout::declare_experts(const std::string& name, Layer& layer) {
  const DecoderSpec::Names& names = spec.names;
  layer.router = declare_normal(name + names.router + ".weight", {spec.experts, spec.hidden_size},
                                Role::kRouter);
  if (spec.has_router_bias()) {
    layer.router_bias = static_cast<int>(router_biases.size());
    router_biases.push_back(name + names.router_bias);
  }
  for (int expert = 0; expert < spec.experts; ++expert) {
    const std::int64_t first = std::ssize(experts);
    layer.mlps.push_back(
        declare_mlp(fmt::format("{}{}.{}", name, names.experts, expert), spec.expert_size));
    std::fill(experts.begin() + first, experts.end(), expert);
  }
  layer.stacks = stack_experts(layer.mlps);
  if (spec.shared_experts > 0)
    layer.shared = declare_mlp(name + names.shared_experts, spec.shared_experts * spec.expert_size);
}

DecoderLayout::Layer DecoderLayout::declare_layer(int index) {
  const DecoderSpec::Names& names = spec.names;
  const std::string name = fmt::format("{}.{}.", names.layers, index);
  const std::int64_t width = spec.hidden_size;
  const std::int64_t values = spec.heads * (spec.latent ? spec.latent->values : spec.head_dim);

  Layer layer;
  layer.attention_norm = declare_norm(name + names.attention_norm, width);
  spec.latent ? declare_latent_heads(name, *spec.latent, layer) : declare_heads(name, layer);
  layer.output = declare_linear(name + names.attention_output, width, values, spec.output_bias);
  layer.mlp_norm = declare_norm(name + names.mlp_norm, width);
  if (spec.has_experts.at(index)) {
    declare_experts(name, layer);
  } else {
    layer.mlps = {declare_mlp(name + names.mlp, spec.intermediate_size)};
  }
  if (spec.scales_residual_start) {
    starts[layer.output.weight].size /= std::sqrt(2.0 * spec.layers);
    for (const Mlp& mlp : layer.mlps) starts[mlp.down.weight].size /= std::sqrt(2.0 * spec.layers);
  }
  return layer;
}

std::vector<DecoderLayout::Stack> DecoderLayout::stack_experts(const std::vector<Mlp>& mlps) const {
  const auto fits = [](std::int64_t width) { return width % ops::kGroupedWidthMultiple == 0; };
  if (!spec.is_gated() || spec.mlp_bias || spec.experts > ops::kMostGroups ||
      !fits(spec.hidden_size) || !fits(spec.expert_size))
    return {};
  std::vector<Stack> stacks{{{}, {{}, {}}, {{}, {}}}, {{}, {{}}, {{}}}};
  const auto add = [](Stack& stack, std::size_t projection, const Linear& linear) {
    stack.weights.push_back(linear.weight);
    if (!linear.lora_a) return;
    stack.lora_a[projection].push_back(*linear.lora_a);
    stack.lora_b[projection].push_back(*linear.lora_b);
  };
  for (const Mlp& expert : mlps) {
    add(stacks[0], 0, *expert.gate);
    add(stacks[0], 1, expert.up);
    add(stacks[1], 0, expert.down);
  }
  for (const Stack& stack : stacks) {
    for (const std::vector<int>& adapters : stack.lora_a) {
      if (!adapters.empty() && (adapters.size() != mlps.size() || !fits(spec.lora->rank)))
        return {};
    }
  }
  return stacks;
}

std::vector<std::vector<int>> DecoderLayout::joined() const {
  std::vector<std::vector<int>> groups;
  for (const Layer& layer : layers) {
    groups.push_back(c10::fmap(layer.qkv, [](const Linear& linear) { return linear.weight; }));
    for (const Stack& stack : layer.stacks) {
      groups.push_back(stack.weights);
      groups.insert(groups.end(), stack.lora_a.begin(), stack.lora_a.end());
      groups.insert(groups.end(), stack.lora_b.begin(), stack.lora_b.end());
    }
    if (const std::optional<Mlp>& shared = layer.shared; shared && shared->gate)
      groups.push_back({shared->gate->weight, shared->up.weight});
    for (const Mlp& mlp : layer.mlps) {
      if (mlp.gate && layer.stacks.empty()) groups.push_back({mlp.gate->weight, mlp.up.weight});
    }
  }
  std::erase_if(groups, [](const std::vector<int>& group) { return group.size() < 2; });
  return groups;
}

}  // namespace muond
