#pragma once

#include "core/state/row_index.h"
#include "core/state/saved_state.h"

namespace muond {

// A saved state as tensors by name, which any tensor file can hold. Beside the rows it has, for
// each parameter, "updates/NAME", its route in "layout/NAME", "order/NAME" and "scaling/NAME", and
// "KIND/NAME" for each kind of numbers per matrix. "share/RANK" says when and how each rank's share
// was saved. docs/reference/formats.md has the format.
using TensorMap = std::map<std::string, at::Tensor>;

[[nodiscard]] TensorMap to_tensor_map(const SavedState& state, int rank, Dialect dialect);

// The updates of all parameters together, which tells the states of two steps apart.
[[nodiscard]] std::int64_t total_updates(const std::vector<SavedParameter>& parameters);

// Adds the rows to `rows`, and returns the parameters. What a state does not say of a parameter's
// route is taken from its namesake in `model`. Throws kInvalid.
[[nodiscard]] std::vector<SavedParameter> from_tensor_map(const TensorMap& tensors,
                                                          const std::vector<Parameter>& model,
                                                          const OptimizerSettings& settings,
                                                          RowIndex& rows);

}  // namespace muond
