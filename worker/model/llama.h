#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "muond/v1/job.pb.h"
#include "worker/optim/routing.h"

namespace muond {

// The Llama decoder, with Hugging Face's parameter names, as a function of weights held elsewhere.
class Llama {
 public:
  explicit Llama(v1::Model config);

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const { return parameters_; }

  // Maps int64 [batch, length] tokens to [batch, length, vocabulary] logits, in the weights' type.
  [[nodiscard]] at::Tensor logits(std::span<const at::Tensor> weights,
                                  const at::Tensor& tokens) const;

  // The config.json with which `transformers` builds the same model.
  [[nodiscard]] std::string hugging_face_config() const;

 private:
  // Indices into the weights.
  struct Linear {
    int weight;
    std::optional<int> bias;
  };
  struct Layer {
    int attention_norm;
    Linear query, key, value, output;
    int mlp_norm;
    Linear gate, up, down;
  };
  class Pass;

  int declare(std::string name, std::vector<std::int64_t> shape, Role role);
  Linear declare_linear(const std::string& name, std::int64_t outputs, std::int64_t inputs,
                        bool bias);

  v1::Model config_;
  std::vector<ParameterSpec> parameters_;
  int embedding_ = 0;
  std::vector<Layer> layers_;
  int final_norm_ = 0;
  int head_ = 0;
};

}  // namespace muond
