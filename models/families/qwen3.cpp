#include "models/families/family.h"

namespace muond::families {

Family qwen3() {
  Family family = qwen2();
  family.type = "qwen3";
  family.architecture = "Qwen3ForCausalLM";
  family.spec.qkv_bias = false;
  family.spec.names.query_norm = "self_attn.q_norm";
  family.spec.names.key_norm = "self_attn.k_norm";
  family.keys.insert("attention_bias");
  family.defaults = {{"head_dim", "128"}};
  return family;
}

}  // namespace muond::families
