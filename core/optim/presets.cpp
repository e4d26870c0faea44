#include "muond/presets.h"

#include "core/optim/conventions.h"

namespace muond {
namespace {

struct Entry {
  Preset defaults;
  Conventions conventions;
};

Entry torch() {
  return {{.settings = {.muon = {.weight_decay = 0.1,
                                 .momentum = 0.95,
                                 .nesterov = true,
                                 .rms_coefficient = 0.2,
                                 .ns_steps = 5,
                                 .eps = 1e-7},
                        .adam = {.beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 0.01}},
           .routing = {.use_muon = true},
           .lr_muon = 1e-3,
           .lr_adamw = 1e-3},
          {.averages_momentum = true, .reference_fuses = true}};
}

// The others' defaults are written as their differences from PyTorch's.

Entry deepmd() {
  Preset defaults = torch().defaults;
  MuonSettings& muon = defaults.settings.muon;
  defaults.lr_muon = 5e-4;
  defaults.adamw_follows_muon = true;
  defaults.routing.muon_mode = StackView::kSlice;
  muon.weight_decay = 0.001;
  muon.scale_rule = ScaleRule::kMatchRmsAdamw;
  muon.rms_coefficient = 0.18;
  muon.ns_schedule = NsSchedule::kTwoStage;
  muon.enable_gram = true;
  muon.magma = true;
  defaults.settings.adam.beta2 = 0.95;
  defaults.settings.adam.eps = 1e-20;
  return {defaults,
          {.averages_momentum = true,
           .routes_by_name = true,
           .polar_express_is_gram_schedule = true,
           .reference_fuses = true}};
}

Entry burn() {
  Preset defaults = torch().defaults;
  defaults.settings.muon.weight_decay = 0;
  defaults.settings.adam.eps = 1e-5;
  defaults.settings.adam.weight_decay = 1e-4;
  return {defaults,
          {.scales_layers_as_transposed = true,
           .reference_is_fp32 = true,
           .cautious_compares_signs = true}};
}

Entry dion() {
  Preset defaults = torch().defaults;
  MuonSettings& muon = defaults.settings.muon;
  defaults.lr_muon = 0.01;
  defaults.adamw_follows_muon = true;
  muon.weight_decay = 0.01;
  muon.nesterov = false;
  muon.scale_rule = ScaleRule::kSpectralUnclamped;
  muon.ns_schedule = NsSchedule::kPolarExpress;
  muon.eps = 1e-8;
  defaults.settings.adam.beta2 = 0.95;
  return {defaults,
          {.adds_eps = true, .gram_takes_squares = true, .reference_rounds_gram_input = true}};
}

const Entry& entry_of(Dialect dialect) {
  // In the order of Dialect.
  static const std::array entries{torch(), deepmd(), burn(), dion()};
  return entries.at(static_cast<std::size_t>(dialect));
}

}  // namespace

Preset preset(Dialect dialect) {
  Preset chosen = entry_of(dialect).defaults;
  chosen.settings.dialect = chosen.routing.dialect = dialect;
  if (chosen.adamw_follows_muon) {
    chosen.lr_adamw = chosen.lr_muon;
    chosen.settings.adam.weight_decay = chosen.settings.muon.weight_decay;
  }
  return chosen;
}

Conventions conventions_of(Dialect dialect) { return entry_of(dialect).conventions; }

}  // namespace muond
