#include "core/optim/matrices.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

#include "core/base/require.h"
#include "core/optim/conventions.h"

namespace muond {
namespace {

using Numbers = std::vector<std::int64_t>;

Numbers range(std::int64_t first, std::int64_t end) {
  Numbers numbers(std::max<std::int64_t>(0, end - first));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Numbers in_order(const Axes& axes) {
  Numbers all = axes.stack;
  all.insert(all.end(), axes.outputs.begin(), axes.outputs.end());
  all.insert(all.end(), axes.inputs.begin(), axes.inputs.end());
  return all;
}

// A tensor's shape, and how matrices lie in it.
struct Reading {
  [[nodiscard]] std::int64_t size_of(const Numbers& chosen) const {
    std::int64_t size = 1;
    for (const std::int64_t axis : chosen) size *= shape[axis];
    return size;
  }
  [[nodiscard]] bool is_one_plain_matrix() const { return axes.stack.empty() && !is_flattened; }

  Numbers shape;
  Axes axes;
  // Its inputs are a filter's channels and places, or whatever `flat` has joined.
  bool is_flattened = false;
  // The description's fused parts apply.
  bool has_parts = false;
};

// The last two axes as a matrix, and the others as a stack.
Axes slices(std::int64_t rank, bool outputs_are_last) {
  return {
      range(0, rank - 2), {rank - (outputs_are_last ? 1 : 2)}, {rank - (outputs_are_last ? 2 : 1)}};
}

Axes completed(Axes axes, const ParameterSpec& spec) {
  const Numbers all = range(0, std::ssize(spec.shape));
  for (Numbers* list : {&axes.stack, &axes.outputs, &axes.inputs}) {
    for (std::int64_t& axis : *list) axis += axis < 0 ? std::ssize(all) : 0;
  }
  if (axes.inputs.empty()) {
    const Numbers named = in_order(axes);
    std::ranges::copy_if(all, std::back_inserter(axes.inputs),
                         [&](std::int64_t axis) { return std::ranges::count(named, axis) == 0; });
  }
  require(!axes.inputs.empty() && std::ranges::is_permutation(in_order(axes), all),
          ": axes must name different axes of ", spec.name, ", whose shape is ",
          shape_text(spec.shape), ", and leave one for the inputs");
  return axes;
}

Reading as_described(const ParameterSpec& spec, const RoutingSettings& settings) {
  const bool by_name = conventions_of(settings.dialect).routes_by_name;
  if (by_name && (spec.is_inferred || spec.role != Role::kHidden)) {
    Numbers shape = spec.shape;
    if (std::erase(shape, 1); shape.size() < 2) shape = spec.shape;
    return {shape, slices(std::ssize(shape), false), false, !spec.is_inferred};
  }
  const bool is_filter = spec.role == Role::kConvolution && spec.shape.size() > 2;
  Axes axes = spec.axes;
  if (axes.outputs.empty())
    axes = is_filter ? Axes{{}, {0}} : slices(std::ssize(spec.shape), false);
  return {spec.shape, completed(axes, spec), is_filter, true};
}

Reading in_view(Reading reading, StackView view, const RoutingSettings& settings) {
  const std::int64_t rank = std::ssize(reading.shape);
  if (view == StackView::kSlice && reading.is_flattened && reading.axes.stack.empty())
    return {reading.shape, slices(rank, reading.axes.outputs.back() == rank - 1)};
  if (view != StackView::kFlat || reading.axes.stack.empty()) return reading;
  const Numbers all = in_order(reading.axes);
  if (conventions_of(settings.dialect).routes_by_name)
    return {reading.shape, {{}, {all.begin(), all.end() - 1}, {all.back()}}};
  return {reading.shape, {{}, {all.front()}, {all.begin() + 1, all.end()}}, true};
}

ElementOrder order_of(const ParameterSpec& spec, const Reading& reading) {
  if (!reading.has_parts || !spec.is_interleaved)
    return ElementOrder::of(reading.shape, in_order(reading.axes));
  const Numbers& outputs = reading.axes.outputs;
  require(outputs.size() == 1 && !spec.blocks.empty() &&
              reading.size_of(outputs) % c10::sum_integers(spec.blocks) == 0,
          ": the interleaved blocks of ", spec.name, " must fill its one axis of outputs");
  return ElementOrder::of(reading.shape, in_order(reading.axes), outputs.front(), spec.blocks);
}

Numbers described_parts(const ParameterSpec& spec, std::int64_t outputs, std::int64_t rows) {
  Numbers parts = spec.blocks;
  const std::int64_t period = c10::sum_integers(parts);
  require(rows % period == 0, ": the blocks ", shape_text(parts), " of ", spec.name,
          " do not add up to its ", rows, " rows");
  if (spec.is_interleaved) {
    for (std::int64_t& part : parts) part *= outputs / period;
  }
  Numbers all;
  for (std::int64_t left = rows / c10::sum_integers(parts); left > 0; --left)
    all.insert(all.end(), parts.begin(), parts.end());
  return all;
}

Numbers parts_by_rule(const ParameterSpec& spec, const RouteRule& rule, std::int64_t rows) {
  if (rule.heads) {
    require(rows % *rule.heads == 0, ": heads is ", *rule.heads, ", which does not divide the ",
            rows, " rows of ", spec.name);
    Numbers heads(*rule.heads, rows / *rule.heads);
    return heads;
  }
  const std::int64_t total = c10::sum_integers(rule.split);
  require(total == rows, ": split ", shape_text(rule.split), " adds up to ", total, ", but ",
          spec.name, " has ", rows, " rows");
  return rule.split;
}

}  // namespace

bool is_routed_by_name(const ParameterSpec& spec, const RoutingSettings& settings) {
  const bool stays_on_adamw = spec.role == Role::kEmbedding || spec.role == Role::kHead ||
                              spec.role == Role::kRouter || spec.role == Role::kTable;
  return conventions_of(settings.dialect).routes_by_name && (spec.is_inferred || !stays_on_adamw);
}

bool is_stack_or_filter(const ParameterSpec& spec, const RoutingSettings& settings) {
  return spec.shape.size() > 2 && !as_described(spec, settings).is_one_plain_matrix();
}

FullRoute as_matrices(const ParameterSpec& spec, const RouteRule& rule,
                      const RoutingSettings& settings) {
  require(spec.shape.size() >= 2, " sends ", spec.name, " to Muon, but its shape ",
          shape_text(spec.shape),
          " is not a matrix; send it to adamw with an earlier rule, or narrow this one");
  const std::int64_t elements = c10::multiply_integers(spec.shape);
  if (elements == 0) return {.route = Route::kMuon, .cols = 1};

  const bool has_axes = !rule.axes.outputs.empty();
  const std::optional<StackView> view = rule.view ? rule.view : settings.muon_mode;
  require(
      !spec.has_unclear_axes || has_axes || view || is_routed_by_name(spec, settings), ": ",
      spec.name, " has the shape ", shape_text(spec.shape),
      ", and nothing tells which axes are its outputs; give it a rule with `to: muon`, and `view: "
      "flat` for a convolution or else its axes, such as `axes: {stack: [0], outputs: [-1]}`");
  Reading reading =
      has_axes ? Reading{spec.shape, completed(rule.axes, spec)} : as_described(spec, settings);
  if (view && !has_axes) reading = in_view(reading, *view, settings);

  const Axes& axes = reading.axes;
  const std::int64_t outputs = reading.size_of(axes.outputs);
  const std::int64_t count = reading.size_of(axes.stack);
  FullRoute route{.route = Route::kMuon,
                  .cols = reading.size_of(axes.inputs),
                  .order = order_of(spec, reading),
                  .matrix_rows = Numbers(count, outputs)};
  route.neuron_size = reading.is_flattened ? reading.shape[axes.inputs.back()] : route.cols;
  if (reading.is_flattened)
    route.neuron_group = axes.inputs.size() > 1 ? reading.shape[axes.inputs.end()[-2]] : 1;
  route.scales_as_transposed = (conventions_of(settings.dialect).scales_layers_as_transposed &&
                                spec.role == Role::kHidden) != (spec.is_turned && !has_axes);

  if (rule.heads || !rule.split.empty()) {
    require(has_axes || (count == 1 && !reading.is_flattened), " splits ", spec.name,
            ", whose shape ", shape_text(spec.shape), " is not one matrix");
    const Numbers parts = parts_by_rule(spec, rule, outputs);
    route.matrix_rows.clear();
    for (std::int64_t matrix = 0; matrix < count; ++matrix)
      route.matrix_rows.insert(route.matrix_rows.end(), parts.begin(), parts.end());
  } else if (reading.has_parts && !spec.blocks.empty() && !reading.is_flattened) {
    route.matrix_rows = described_parts(spec, outputs, count * outputs);
  }
  const auto holds_heads = [&](std::int64_t rows) { return rows % spec.head_size == 0; };
  if (settings.per_head && spec.head_size > 0 && reading.has_parts && !reading.is_flattened &&
      !rule.heads && rule.split.empty() && std::ranges::all_of(route.matrix_rows, holds_heads))
    route.matrix_rows.assign(count * outputs / spec.head_size, spec.head_size);
  return route;
}

ElementOrder described_order(const ParameterSpec& spec) {
  return spec.shape.size() < 2 ? ElementOrder() : order_of(spec, as_described(spec, {}));
}

}  // namespace muond
