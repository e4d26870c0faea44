#pragma once

#include "muond/settings.h"

namespace muond {

// The details in which implementations of Muon differ, and that have no key. A preset is a set of
// these, beside its defaults. Code tests a convention, and never a preset's name.
struct Conventions {
  // Momentum is an average of gradients, and not a sum that is 1 / (1 - mu) times larger.
  bool averages_momentum = false;
  // Routes go by a parameter's name and its stored shape without the axes of size 1, unless the
  // model has declared it. `flat` then reads a tensor as (rest, last).
  bool routes_by_name = false;
  // A linear layer's scale is that of [inputs, outputs].
  bool scales_layers_as_transposed = false;
  // A matrix is divided by its norm plus eps, and not by the larger of the two.
  bool adds_eps = false;
  // `enable_gram` takes square matrices too.
  bool gram_takes_squares = false;
  // `polar_express` names the Gram schedule's coefficients.
  bool polar_express_is_gram_schedule = false;
  // Under `ns_precision: reference`: the standard iteration is in FP32, and not in BF16; it rounds
  // a matmul and the sum after it once; and the Gram iteration's input is rounded to BF16.
  bool reference_is_fp32 = false;
  bool reference_fuses = false;
  bool reference_rounds_gram_input = false;
  // AdamW's cautious decay compares signs, with zero as positive, and does not test the product.
  bool cautious_compares_signs = false;
};

[[nodiscard]] Conventions conventions_of(Dialect dialect);

// Calls `visit(name, value)` for each.
template <typename Visit>
void each_convention(const Conventions& conventions, Visit visit) {
  visit("averages_momentum", conventions.averages_momentum);
  visit("routes_by_name", conventions.routes_by_name);
  visit("scales_layers_as_transposed", conventions.scales_layers_as_transposed);
  visit("adds_eps", conventions.adds_eps);
  visit("gram_takes_squares", conventions.gram_takes_squares);
  visit("polar_express_is_gram_schedule", conventions.polar_express_is_gram_schedule);
  visit("reference_is_fp32", conventions.reference_is_fp32);
  visit("reference_fuses", conventions.reference_fuses);
  visit("reference_rounds_gram_input", conventions.reference_rounds_gram_input);
  visit("cautious_compares_signs", conventions.cautious_compares_signs);
}

}  // namespace muond
