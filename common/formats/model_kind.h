#pragma once

#include "muond/v1/job.pb.h"

namespace muond {

// What follows from a job's `model.type`.
struct ModelKind {
  // One of the families of models/families.
  bool is_built_in = false;
  // It reads tokens, and its `model.from` is a Hugging Face folder or a name on the Hub.
  bool is_language_model = false;
  // Its ranks are Python processes, which keep FP32 weights and compute under autocast.
  bool runs_in_python = false;
  // It can work layer by layer, as sharded weights and activation checkpointing need.
  bool has_layers = false;
};

// A model without a type takes a built-in family from its folder.
[[nodiscard]] inline ModelKind kind_of(const v1::Model& model) {
  if (model.type() == "python") return {.runs_in_python = true, .has_layers = true};
  if (model.type() == "transformers")
    return {.is_language_model = true, .runs_in_python = true, .has_layers = true};
  if (model.type() == "exported" || model.type() == "replay") return {};
  return {.is_built_in = true, .is_language_model = true, .has_layers = true};
}

// Of a built-in model, in each layer that has any. Its family decides the key.
[[nodiscard]] inline int routed_experts(const v1::Model& model) {
  return model.has_n_routed_experts() ? model.n_routed_experts() : model.num_experts();
}

}  // namespace muond
