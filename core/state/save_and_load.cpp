#include "core/state/save_and_load.h"

#include <c10/core/DeviceGuard.h>

#include "core/base/require.h"
#include "core/kernels/staging.h"

namespace muond {
namespace {

void check_rows(const StateRows& live, const Parameter& parameter, const RowIndex& rows,
                bool is_fork) {
  const std::string& name = parameter.spec.name;
  const std::int64_t cols = live.values.size(1);
  const auto [saved_rows, saved_cols] = rows.extent(live.kind, name);
  // A fork may see the same elements as other rows.
  require(is_fork || saved_rows == 0 || (saved_cols == cols && saved_rows <= parameter.rows),
          "the saved ", live.kind, " of ", name, " has another shape");
  require(rows.covers(live.kind, name, live.first_row * cols, live.values.numel()),
          "the state lacks rows ", live.first_row, " to ", live.first_row + live.values.size(0),
          " of the ", live.kind, " of ", name,
          "; it must come from the same settings, and on another rank count be the merged states "
          "of all ranks");
}

// A resume must have a use for all that was saved, and all that it has a use for.
void check_kinds(const StepContext& context, int index, const SavedParameter& saved,
                 const RowIndex& rows) {
  const std::vector<StateKind> kinds = state_kinds(context.settings, saved.route, true);
  for (const std::string& kind : rows.kinds_of(saved.name)) {
    require(std::ranges::count(kinds, kind, &StateKind::name) > 0, "the state has a ", kind,
            " for ", saved.name, ", which these settings do not use");
  }
  const auto& live = context.state.shared[index].per_matrix;
  for (const auto& [one, other] :
       {std::pair(&live, &saved.shared.per_matrix), {&saved.shared.per_matrix, &live}}) {
    for (const auto& [kind, numbers] : *one) {
      require(other->contains(kind) && other->at(kind).size() == numbers.size(),
              "the state and these settings differ in the ", kind, " of ", saved.name);
    }
  }
}

SavedState with_shared_state(const StepContext& context, std::vector<StateRows> rows) {
  SavedState saved{{}, std::move(rows)};
  for (std::size_t index = 0; const Parameter& parameter : context.parameters)
    saved.parameters.push_back(saved_as(parameter, context.state.shared[index++]));
  return saved;
}

}  // namespace

void assign_rows(const StateRows& live, const at::Tensor& values) {
  const at::ScalarType type = live.values.scalar_type();
  // Checkpoints and exports hold a frozen weight as it came.
  if (type != at::kFloat && !values.to(type).to(values.scalar_type()).equal(values))
    live.values.set_data(live.values.to(at::kFloat));
  live.values.view({-1}).copy_(values);
}

void load_state(const StepContext& context, const std::vector<SavedParameter>& saved,
                const RowIndex& rows, const std::optional<OptimizerSettings>& before) {
  const std::vector<Parameter>& parameters = context.parameters;
  const std::vector<StateRows> all_live = context.state.rows(context.plan);
  std::vector<Inherited> inherited;
  agree(context.comm, [&] {
    inherited = before ? inherit_compatible(saved, *before, parameters, context.settings)
                       : inherit_all(saved, parameters);
    for (const StateRows& live : all_live) {
      if (inherited[live.parameter].source(live.kind, rows) == live.kind)
        check_rows(live, parameters[live.parameter], rows, before.has_value());
    }
    for (int index = 0; !before && index < std::ssize(parameters); ++index)
      check_kinds(context, index, *inherited[index].saved, rows);
    return "";
  });
  for (const StateRows& live : all_live) {
    const std::optional<std::string_view> kind = inherited[live.parameter].source(live.kind, rows);
    if (!kind) continue;
    assign_rows(live, rows.read(*kind, parameters[live.parameter].spec.name,
                                live.first_row * live.values.size(1), live.values.numel()));
  }
  for (std::size_t index = 0; const auto& [source, reset] : inherited) {
    SharedState& shared = context.state.shared[index++];
    if (!reset.contains(kMomentum.name)) shared.updates = source->shared.updates;
    for (auto& [kind, numbers] : shared.per_matrix) {
      if (!reset.contains(kind)) numbers = source->shared.per_matrix.at(kind);
    }
  }
}

std::vector<SavedParameter> load_state(const StepContext& context,
                                       const std::function<const TensorMap&()>& read) {
  RowIndex rows;
  std::vector<SavedParameter> saved;
  const std::vector<std::string> updates = agree(context.comm, [&] {
    saved = from_tensor_map(read(), context.parameters, context.settings, rows);
    return std::to_string(total_updates(saved));
  });
  require(std::ranges::count(updates, updates.front()) == std::ssize(updates),
          "the state's shares are of different steps");
  load_state(context, saved, rows);
  return saved;
}

SavedState copy_state(const StepContext& context, std::vector<StateRows> rows,
                      std::optional<at::Device> device) {
  for (StateRows& part : rows) {
    const bool may_change = !device || context.parameters[part.parameter].route != Route::kFrozen;
    part.values = part.values.to(device.value_or(part.values.device()), at::kFloat,
                                 /*non_blocking=*/false, /*copy=*/may_change);
  }
  return with_shared_state(context, std::move(rows));
}

SavedState snapshot_state(const StepContext& context) {
  std::vector<StateRows> rows = context.state.rows(context.plan);
  if (context.device.is_cpu()) return copy_state(context, std::move(rows), context.device);
  const c10::DeviceGuard on_device(context.device);
  // PyTorch keeps pinned memory for good, and a frozen base may be far larger than what trains.
  std::vector<StateRows*> trained;
  std::vector<at::Tensor> values;
  for (StateRows& part : rows) {
    if (context.parameters[part.parameter].route == Route::kFrozen) {
      part.values = part.values.cpu().to(at::kFloat);
    } else {
      values.push_back(trained.emplace_back(&part)->values);
    }
  }
  for (std::size_t index = 0; at::Tensor& copy : fetch_copies(context.device, values))
    trained[index++]->values = std::move(copy);
  return with_shared_state(context, std::move(rows));
}

}  // namespace muond
