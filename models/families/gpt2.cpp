#include "models/families/family.h"

namespace muond::families {

Family gpt2() {
  Family family{.type = "gpt2", .architecture = "GPT2LMHeadModel"};
  DecoderSpec& spec = family.spec;
  spec.names = {.embedding = "transformer.wte",
                .positions = "transformer.wpe",
                .layers = "transformer.h",
                .attention_norm = "ln_1",
                .qkv = {"attn.c_attn"},
                .attention_output = "attn.c_proj",
                .mlp_norm = "ln_2",
                .mlp = "mlp",
                .up = "c_fc",
                .down = "c_proj",
                .final_norm = "transformer.ln_f",
                .head = "lm_head"};
  spec.norm_has_bias = spec.qkv_bias = spec.output_bias = spec.mlp_bias = true;
  spec.is_stored_transposed = spec.scales_residual_start = true;
  spec.honours_padding = false;
  family.keys.insert({"resid_pdrop", "embd_pdrop", "layer_norm_epsilon"});
  family.defaults = {
      {"tie_word_embeddings", "true"}, {"hidden_act", "gelu_new"}, {"attention_dropout", "0.1"}};
  family.config_defaults = {{"vocab_size", "50257"},
                            {"hidden_size", "768"},
                            {"num_hidden_layers", "12"},
                            {"num_attention_heads", "12"},
                            {"max_position_embeddings", "1024"},
                            {"bos_token_id", "50256"},
                            {"eos_token_id", "50256"}};
  family.fixed.insert(
      {{"scale_attn_by_inverse_layer_idx", "false"}, {"scale_attn_weights", "true"}});
  family.harmless = {"n_ctx",
                     "reorder_and_upcast_attn",
                     "summary_activation",
                     "summary_first_dropout",
                     "summary_proj_to_labels",
                     "summary_type",
                     "summary_use_proj"};
  family.config_uses_aliases = true;
  return family;
}

}  // namespace muond::families
