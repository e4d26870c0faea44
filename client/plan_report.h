#pragma once

#include <string>

#include "muond/v1/plan.pb.h"

namespace muond {

// Parameters that differ only in the numbers in their names become one, as in `layers.{0..29}.up`.
[[nodiscard]] v1::Plan with_layers_folded(v1::Plan plan);
[[nodiscard]] std::string report(const v1::Plan& plan);

}  // namespace muond
