#pragma once

#include "core/optim/routing.h"

namespace muond {

// Whether the settings go by the parameter's name and stored shape, and not by its description.
[[nodiscard]] bool is_routed_by_name(const ParameterSpec& spec, const RoutingSettings& settings);

// Whether the tensor is more than one plain matrix, so that `muon_mode` applies to it.
[[nodiscard]] bool is_stack_or_filter(const ParameterSpec& spec, const RoutingSettings& settings);

// The Muon route of a parameter: its matrices, by its description and by `rule`. Throws kInvalid,
// with a message that goes on from the name of whatever sent it there.
[[nodiscard]] FullRoute as_matrices(const ParameterSpec& spec, const RouteRule& rule,
                                    const RoutingSettings& settings);

// The order of the elements in the matrices that the description alone gives.
[[nodiscard]] ElementOrder described_order(const ParameterSpec& spec);

}  // namespace muond
