#pragma once

#include "core/state/row_index.h"
#include "core/state/saved_state.h"

namespace muond {

// A saved state as tensors by name, which any tensor file can hold. Beside the rows it has, for
// each parameter, "updates/NAME", "layout/NAME" and with Magma "magma_scores/NAME". "share/RANK"
// says when and how each rank's share was saved.
using TensorMap = std::map<std::string, at::Tensor>;

[[nodiscard]] TensorMap to_tensor_map(const SavedState& state, int rank, Dialect dialect);

// The updates of all parameters together, which tells the states of two steps apart.
[[nodiscard]] std::int64_t total_updates(const std::vector<SavedParameter>& parameters);

// Adds the rows to `rows`, and returns the parameters. Release 0.1.0 saved no layouts, so a
// parameter without one is taken to have that of its namesake in `own`. Throws kInvalid.
[[nodiscard]] std::vector<SavedParameter> from_tensor_map(const TensorMap& tensors,
                                                          const std::vector<Parameter>& own,
                                                          Dialect dialect, RowIndex& rows);

}  // namespace muond
