#include "models/families/family.h"

namespace muond::families {

Family deepseek_v3() {
  Family family = llama();
  family.type = "deepseek_v3";
  family.published_types = {"kimi_k2"};
  family.architecture = "DeepseekV3ForCausalLM";
  DecoderSpec::Names& names = family.spec.names;
  names.qkv = {"self_attn.q_proj"};
  names.latent = {.query_down = "self_attn.q_a_proj",
                  .query_norm = "self_attn.q_a_layernorm",
                  .query_up = "self_attn.q_b_proj",
                  .down = "self_attn.kv_a_proj_with_mqa",
                  .norm = "self_attn.kv_a_layernorm",
                  .up = "self_attn.kv_b_proj"};
  names.router = "mlp.gate";
  names.router_bias = "mlp.gate.e_score_correction_bias";
  names.experts = "mlp.experts";
  names.shared_experts = "mlp.shared_experts";
  family.keys.insert({"n_routed_experts", "n_shared_experts", "num_experts_per_tok",
                      "moe_intermediate_size", "norm_topk_prob", "n_group", "topk_group",
                      "routed_scaling_factor", "first_k_dense_replace", "router_bias_rate",
                      "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim",
                      "v_head_dim", "rope_interleave"});
  family.keys.erase("head_dim");
  family.keys.erase("mlp_bias");
  family.defaults["norm_topk_prob"] = "true";
  family.config_defaults = {{"vocab_size", "129280"},
                            {"hidden_size", "7168"},
                            {"intermediate_size", "18432"},
                            {"moe_intermediate_size", "2048"},
                            {"num_hidden_layers", "61"},
                            {"num_attention_heads", "128"},
                            {"num_key_value_heads", "128"},
                            {"n_routed_experts", "256"},
                            {"num_experts_per_tok", "8"},
                            {"n_group", "8"},
                            {"topk_group", "4"},
                            {"first_k_dense_replace", "3"},
                            {"q_lora_rank", "1536"},
                            {"kv_lora_rank", "512"},
                            {"qk_nope_head_dim", "128"},
                            {"qk_rope_head_dim", "64"},
                            {"v_head_dim", "128"},
                            {"max_position_embeddings", "4096"},
                            {"bos_token_id", "0"},
                            {"eos_token_id", "1"}};
  family.fixed.insert(
      {{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}, {"moe_layer_freq", "1"}});
  // The first two follow from other keys. `transformers` reads none of the rest, so it has neither
  // the loss that balances each sequence nor the layer that predicts a further token.
  family.harmless.insert({"head_dim", "qk_head_dim", "auto_map", "ep_size", "aux_loss_alpha",
                          "seq_aux", "num_nextn_predict_layers", "output_router_logits"});
  return family;
}

}  // namespace muond::families
