#include "models/families/family.h"

namespace muond::families {

Family qwen3_moe() {
  Family family = qwen3();
  family.type = "qwen3_moe";
  family.architecture = "Qwen3MoeForCausalLM";
  family.spec.names.router = "mlp.gate";
  family.spec.names.experts = "mlp.experts";
  family.keys.insert({"num_experts", "num_experts_per_tok", "moe_intermediate_size",
                      "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers",
                      "router_aux_loss_coef"});
  family.keys.erase("layer_types");
  family.fixed["layer_types"] = "full_attention";
  family.defaults.erase("head_dim");
  family.config_defaults = {{"vocab_size", "151936"},
                            {"hidden_size", "2048"},
                            {"intermediate_size", "6144"},
                            {"num_hidden_layers", "24"},
                            {"num_attention_heads", "32"},
                            {"num_key_value_heads", "4"},
                            {"max_position_embeddings", "32768"},
                            {"num_experts", "128"},
                            {"num_experts_per_tok", "8"},
                            {"moe_intermediate_size", "768"}};
  // The job's `router_aux_loss_coef` alone decides whether the balancing loss is added.
  family.harmless.insert("output_router_logits");
  return family;
}

}  // namespace muond::families
