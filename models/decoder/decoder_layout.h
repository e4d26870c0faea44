#pragma once

#include <optional>
#include <vector>

#include "core/optim/routing.h"
#include "models/families/decoder_spec.h"

namespace muond {

// The parameters of a built-in model, under Hugging Face's names. Each `int` below is an index into
// `parameters`. Stage 0 embeds, stage n is layer n - 1, and the last stage is the head.
class DecoderLayout {
 public:
  // Every weight is [outputs, inputs], even where the family's files hold it transposed.
  struct Linear {
    int weight = 0;
    std::optional<int> bias;
    std::optional<int> lora_a;
    std::optional<int> lora_b;
  };
  // RMSNorm, or with a bias LayerNorm.
  struct Norm {
    int weight = 0;
    std::optional<int> bias;
  };
  struct Mlp {
    std::optional<Linear> gate;
    Linear up;
    Linear down;
  };
  // The same projections of all experts of a layer, for one grouped matmul.
  struct Stack {
    // The first expert's, then the second's, and so on.
    std::vector<int> weights;
    // By projection, each expert's adapter; or none.
    std::vector<std::vector<int>> lora_a;
    std::vector<std::vector<int>> lora_b;
  };
  // What follows the matrices in `qkv`, which are then the queries' first and the latent's.
  struct Latent {
    // Both or neither.
    std::optional<Norm> query_norm;
    std::optional<Linear> query_up;
    Norm norm;
    Linear up;
  };
  struct Layer {
    Norm attention_norm;
    // Query, key and value, or one matrix that holds them in that order.
    std::vector<Linear> qkv;
    std::optional<Latent> latent;
    std::optional<Norm> query_norm;
    std::optional<Norm> key_norm;
    Linear output;
    Norm mlp_norm;
    // With a router, `mlps` are its experts. Otherwise there is one.
    std::optional<int> router;
    // Its place in `router_biases`.
    std::optional<int> router_bias;
    std::vector<Mlp> mlps;
    std::optional<Mlp> shared;
    // Gate and up, and then down. There are none if a grouped matmul cannot take the experts.
    std::vector<Stack> stacks;
  };
  struct Start {
    enum class Kind : std::uint8_t { kConstant, kNormal, kUniform };
    Kind kind = Kind::kConstant;
    // The constant, the standard deviation, or the bound.
    double size = 0;
    bool is_adapter = false;
    bool is_stored_transposed = false;
  };

  // Throws kInvalid for a LoRA target that matches nothing.
  explicit DecoderLayout(DecoderSpec given);

  [[nodiscard]] double lora_scale() const {
    return spec.lora->alpha / static_cast<double>(spec.lora->rank);
  }

  // See Workload::joined_parameters.
  [[nodiscard]] std::vector<std::vector<int>> joined() const;

  DecoderSpec spec;
  std::vector<ParameterSpec> parameters;
  std::vector<Start> starts;
  // By parameter: its expert, or -1.
  std::vector<int> experts;
  std::vector<std::vector<int>> stages;
  std::vector<Linear> adapted;
  // The names of the model's buffers, each of which has a number for each expert.
  std::vector<std::string> router_biases;

  int embedding = 0;
  std::optional<int> positions;
  std::vector<Layer> layers;
  Norm final_norm;
  int head = 0;

 private:
  int declare(std::string name, std::vector<std::int64_t> shape, Role role, Start start);
  int declare_normal(std::string name, std::vector<std::int64_t> shape, Role role);
  Norm declare_norm(const std::string& name, std::int64_t width);
  Linear declare_linear(const std::string& name, std::int64_t outputs, std::int64_t inputs,
                        bool bias, const std::vector<std::int64_t>& blocks = {});
  Mlp declare_mlp(const std::string& name, std::int64_t inner);
  void set_head_size(const Linear& linear, std::int64_t rows);
  void declare_heads(const std::string& name, Layer& layer);
  void declare_latent_heads(const std::string& name, const DecoderSpec::Latent& sizes,
                            Layer& layer);
  void declare_experts(const std::string& name, Layer& layer);
  Layer declare_layer(int index);
  [[nodiscard]] std::vector<Stack> stack_experts(const std::vector<Mlp>& mlps) const;
  [[nodiscard]] bool trains_in_full(const std::string& parameter) const;
  [[nodiscard]] bool is_lora_target(const std::string& module);

  std::vector<bool> target_is_used_;
};

}  // namespace muond
