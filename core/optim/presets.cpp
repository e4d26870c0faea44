#include "muond/presets.h"

namespace muond {
namespace {

Preset torch() {
  return {.settings = {.muon = {.weight_decay = 0.1,
                                .momentum = 0.95,
                                .nesterov = true,
                                .rms_coefficient = 0.2,
                                .ns_steps = 5,
                                .eps = 1e-7},
                       .adam = {.beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 0.01}},
          .routing = {.use_muon = true},
          .lr_muon = 1e-3,
          .lr_adamw = 1e-3};
}

}  // namespace

// Each of the others is written as its differences from PyTorch's.
Preset preset(Dialect dialect) {
  Preset own = torch();
  own.settings.dialect = own.routing.dialect = dialect;
  MuonSettings& muon = own.settings.muon;
  AdamSettings& adam = own.settings.adam;
  switch (dialect) {
    case Dialect::kTorch:
      break;
    case Dialect::kDeepmd:
      own.lr_muon = 5e-4;
      own.adamw_follows_muon = true;
      own.routing.muon_mode = StackView::kSlice;
      muon.weight_decay = 0.001;
      muon.scale_rule = ScaleRule::kMatchRmsAdamw;
      muon.rms_coefficient = 0.18;
      muon.ns_schedule = NsSchedule::kTwoStage;
      muon.enable_gram = true;
      muon.magma = true;
      adam.beta2 = 0.95;
      adam.eps = 1e-20;
      break;
    case Dialect::kBurn:
      muon.weight_decay = 0;
      adam.eps = 1e-5;
      adam.weight_decay = 1e-4;
      break;
    case Dialect::kDion:
      own.lr_muon = 0.01;
      own.adamw_follows_muon = true;
      muon.weight_decay = 0.01;
      muon.nesterov = false;
      muon.scale_rule = ScaleRule::kSpectralUnclamped;
      muon.ns_schedule = NsSchedule::kPolarExpress;
      muon.eps = 1e-8;
      adam.beta2 = 0.95;
      break;
  }
  if (own.adamw_follows_muon) {
    own.lr_adamw = own.lr_muon;
    adam.weight_decay = muon.weight_decay;
  }
  return own;
}

}  // namespace muond
