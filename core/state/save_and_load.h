#pragma once

#include "core/optim/step_context.h"
#include "core/state/inherited.h"
#include "core/state/tensor_map.h"

// Between a step's live state and a saved one.
namespace muond {

// Copies flat `values` into live rows. A frozen weight that its type would round gets a master.
void assign_rows(const StateRows& live, const at::Tensor& values);

// Collective. Takes a state that any number of ranks saved, and reads only this rank's rows of it.
// For a fork, `before` gives the settings that it was saved under. If it does not fit on some rank,
// all ranks throw and nothing has changed.
void load_state(const StepContext& context, const std::vector<SavedParameter>& saved,
                const RowIndex& rows, const std::optional<OptimizerSettings>& before = {});
// The same from tensors by name, whose parameters it returns. If `read` throws an Error on some
// rank, all ranks do.
std::vector<SavedParameter> load_state(const StepContext& context,
                                       const std::function<const TensorMap&()>& read);

// A copy of these rows with the shared state, on `device` if that is given; frozen rows may then be
// views.
[[nodiscard]] SavedState copy_state(const StepContext& context, std::vector<StateRows> rows,
                                    std::optional<at::Device> device);
// A copy of this rank's share on the CPU, for a checkpoint. From a GPU its tensors share pinned
// blocks.
[[nodiscard]] SavedState snapshot_state(const StepContext& context);

}  // namespace muond
