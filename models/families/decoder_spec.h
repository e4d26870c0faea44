#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace muond {

// A built-in decoder as plain data. Its family fills in the names and the structure, and a job the
// rest, whose meanings are those of the job's keys.
struct DecoderSpec {
  // The modules' names in the family's files. A part whose name is empty does not exist.
  struct Names {
    std::string embedding;
    // A learned table. Without it, positions are rotary.
    std::string positions;
    // A layer's number follows this, and then one of the names up to `experts`.
    std::string layers;
    std::string attention_norm;
    // Query, key and value, or one matrix that holds them in that order.
    std::vector<std::string> qkv;
    // With these, `qkv` has only the queries' matrix, for a model whose queries have no latent.
    struct Latent {
      std::string query_down;
      std::string query_norm;
      std::string query_up;
      std::string down;
      std::string norm;
      std::string up;
    } latent;
    std::string query_norm;
    std::string key_norm;
    std::string attention_output;
    std::string mlp_norm;
    std::string mlp;
    std::string router;
    // With it, scores are sigmoids, and this bias balances the experts in the place of a loss.
    std::string router_bias;
    std::string shared_experts;
    std::string experts;
    // Within the MLP, or within an expert.
    std::string gate;
    std::string up;
    std::string down;
    std::string final_norm;
    std::string head;
  };
  struct RopeScaling {
    enum class Rule : std::uint8_t { kLinear, kLlama3, kYarn };
    Rule rule = Rule::kLinear;
    double factor = 1;
    // A frequency with fewer turns in the original length than the first is slowed in full, and one
    // with more than the second is left alone.
    double few_turns = 0;
    double many_turns = 0;
    std::int64_t original_length = 0;
    // YaRN's.
    bool truncates = false;
    double attention_factor = 1;
  };
  // Keys and values come from one narrow vector for all heads, and so may the queries.
  struct Latent {
    // 0 for queries without one.
    std::int64_t query_rank = 0;
    std::int64_t rank = 0;
    // A head's widths. Its query and key have a plain part, and then a rotary one.
    std::int64_t plain = 0;
    std::int64_t rotary = 0;
    std::int64_t values = 0;
    bool interleaves = false;
    // YaRN's factor on the logits.
    double sharpness = 1;
  };
  struct Lora {
    std::int64_t rank = 0;
    double alpha = 0;
    double dropout = 0;
    std::vector<std::string> targets;
    std::vector<std::string> modules_to_save;
  };

  Names names;
  // LayerNorm, in place of RMSNorm.
  bool norm_has_bias = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  // The family's files hold hidden matrices as [inputs, outputs].
  bool is_stored_transposed = false;
  // The matrices that write to the residual stream start smaller with depth.
  bool scales_residual_start = false;
  // Whether `pad_token_id` keeps a row of the embedding from training.
  bool honours_padding = true;

  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  int layers = 0;
  std::int64_t heads = 0;
  std::int64_t key_heads = 0;
  // With `latent`, the wider of a head's query and its values.
  std::int64_t head_dim = 0;
  std::optional<Latent> latent;
  std::int64_t max_positions = 0;
  double norm_eps = 0;
  double rope_theta = 0;
  std::optional<RopeScaling> rope_scaling;
  // By layer: the positions that a token attends to, or 0 for all.
  std::vector<std::int64_t> windows;
  bool ties_embeddings = false;
  double initializer_range = 0;
  std::string activation;
  double attention_dropout = 0;
  double residual_dropout = 0;
  double embedding_dropout = 0;
  // The row of the embedding that gets no gradient, or -1.
  std::int64_t padding_token = -1;
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t expert_size = 0;
  bool normalizes_shares = false;
  double share_factor = 1;
  std::int64_t shared_experts = 0;
  std::int64_t groups = 1;
  std::int64_t groups_per_token = 1;
  double bias_rate = 0;
  // By layer.
  std::vector<bool> has_experts;
  double balancing_weight = 0;
  std::optional<Lora> lora;
  // On a GPU, only PyTorch's public operators.
  bool has_plain_kernels = false;

  [[nodiscard]] bool is_rotary() const { return names.positions.empty(); }
  [[nodiscard]] std::int64_t rotary_width() const { return latent ? latent->rotary : head_dim; }
  [[nodiscard]] bool has_router_bias() const { return !names.router_bias.empty(); }
  [[nodiscard]] bool is_gated() const { return !names.gate.empty(); }
};

}  // namespace muond
