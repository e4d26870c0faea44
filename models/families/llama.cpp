#include "models/families/family.h"

namespace muond::families {

Family llama() {
  Family family{.type = "llama", .architecture = "LlamaForCausalLM"};
  family.spec.names = {.embedding = "model.embed_tokens",
                       .layers = "model.layers",
                       .attention_norm = "input_layernorm",
                       .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                       .attention_output = "self_attn.o_proj",
                       .mlp_norm = "post_attention_layernorm",
                       .mlp = "mlp",
                       .gate = "gate_proj",
                       .up = "up_proj",
                       .down = "down_proj",
                       .final_norm = "model.norm",
                       .head = "lm_head"};
  family.keys.insert({"num_key_value_heads", "head_dim", "rms_norm_eps", "rope_theta",
                      "rope_scaling", "attention_bias", "mlp_bias"});
  family.config_defaults = {{"vocab_size", "32000"},        {"hidden_size", "4096"},
                            {"intermediate_size", "11008"}, {"num_hidden_layers", "32"},
                            {"num_attention_heads", "32"},  {"max_position_embeddings", "2048"},
                            {"bos_token_id", "1"},          {"eos_token_id", "2"}};
  family.harmless = {"is_llama_config", "pretraining_tp"};
  family.fixed["rope_interleaved"] = "false";
  return family;
}

}  // namespace muond::families
