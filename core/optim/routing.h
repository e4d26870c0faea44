#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/optim/settings.h"
#include "core/optim/words.h"

namespace muond {

// A parameter with its route, seen as `rows` rows of `cols` elements in storage order.
struct Parameter {
  ParameterSpec spec;
  Route route = Route::kAdamw;
  std::string reason;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  // On the Muon route, the row count of each matrix; they sum to `rows`.
  std::vector<std::int64_t> matrix_rows;
  // Whether a row holds all of the stored dimensions after the first.
  bool flattened = false;
  // From its rule: the factor on its group's rate, and a decay in place of the group's.
  double lr_scale = 1;
  std::optional<double> weight_decay;
};

// Gives each parameter exactly one route. It never sees the rank count. Throws kInvalid, with the
// names, for a rule that matches nothing or cannot apply.
[[nodiscard]] std::vector<Parameter> route_parameters(const std::vector<ParameterSpec>& specs,
                                                      const RoutingSettings& settings);

// A warning for each rule that has no effect, since earlier ones take all that it matches.
[[nodiscard]] std::vector<std::string> shadowed_rules(const std::vector<Parameter>& parameters,
                                                      const RoutingSettings& settings);

// "[3, 4]".
[[nodiscard]] std::string shape_text(const std::vector<std::int64_t>& shape);

}  // namespace muond
