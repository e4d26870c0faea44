#pragma once

#include <ATen/core/ivalue.h>

#include "core/session.h"

namespace muond {

struct ResolvedKeys {
  OptimizerSettings optimizer;
  RoutingSettings routing;
  Rates rates;
  // The factor by which `lr_adjust` has divided AdamW's rate.
  double adam_divisor = 1;
};

// Reads a job's `muon`, `adamw`, `routes` and `max_grad_norm`, which come as a tuple in that order,
// as the daemon would. A mapping is a tuple of (key, value) pairs, a list is a tuple, and None is a
// key that is not given. Throws kInvalid.
[[nodiscard]] ResolvedKeys resolve_keys(const c10::IValue& keys);

// Rewords an error of the core in the names of those keys.
[[nodiscard]] std::string in_words_of_keys(std::string message);

}  // namespace muond
