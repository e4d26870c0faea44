#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/optim/settings.h"
#include "core/optim/words.h"
#include "core/sharding/element_order.h"

namespace muond {

// All that the router decides about a parameter, and that gives its state a meaning. A saved state
// holds this, and goes on under it whatever a later router would decide.
struct FullRoute {
  bool operator==(const FullRoute&) const = default;

  Route route = Route::kAdamw;
  // The optimizer sees rows of `cols` elements, in this order.
  std::int64_t cols = 0;
  ElementOrder order;

  // On the Muon route, the row count of each matrix.
  std::vector<std::int64_t> matrix_rows;
  // The elements that count as one neuron: a row, or as in Dion the last axis of a flattened
  // tensor. So many neurons of such a tensor have one norm; 0 stands for the whole matrix.
  std::int64_t neuron_size = 1;
  std::int64_t neuron_group = 0;
  // See Conventions::scales_layers_as_transposed.
  bool scales_as_transposed = false;
};

struct Parameter : FullRoute {
  ParameterSpec spec;
  std::string reason;
  std::int64_t rows = 0;
  // From its rule: the factor on its group's rate, and a decay in place of the group's.
  double lr_scale = 1;
  std::optional<double> weight_decay;
  // In place of the settings': Muon's momentum or Adam's first beta, and Adam's other two numbers.
  std::optional<double> momentum;
  std::optional<double> beta2;
  std::optional<double> eps;
};

// Gives each parameter exactly one route. It never sees the rank count. Throws kInvalid, with the
// names, for a rule that matches nothing or cannot apply. python/muond/optim/routes.py is its twin.
[[nodiscard]] std::vector<Parameter> route_parameters(const std::vector<ParameterSpec>& specs,
                                                      const RoutingSettings& settings);

// A parameter on a route that it was saved with, and with the rates that the rules give it.
[[nodiscard]] Parameter on_saved_route(const ParameterSpec& spec, const FullRoute& saved,
                                       const RoutingSettings& settings);

// Warnings: of a rule that has no effect, and of a model in which no output head was found.
[[nodiscard]] std::vector<std::string> routing_warnings(const std::vector<Parameter>& parameters,
                                                        const RoutingSettings& settings);

// The factor on the orthogonalized update of one of the parameter's matrices.
[[nodiscard]] double update_scale(const MuonSettings& muon, const FullRoute& parameter,
                                  std::int64_t rows);
[[nodiscard]] double weight_decay_of(const Parameter& parameter, const OptimizerSettings& settings);

// "muon as 3 of 8x8", or "adamw".
[[nodiscard]] std::string route_text(const FullRoute& route);
// "[3, 4]".
[[nodiscard]] std::string shape_text(const std::vector<std::int64_t>& shape);

}  // namespace muond
