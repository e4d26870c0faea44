#include "models/families/family.h"

namespace muond::families {

Family qwen2() {
  Family family = llama();
  family.type = "qwen2";
  family.architecture = "Qwen2ForCausalLM";
  family.spec.qkv_bias = true;
  family.keys.erase("attention_bias");
  family.keys.erase("mlp_bias");
  family.config_defaults = {{"vocab_size", "151936"},
                            {"hidden_size", "4096"},
                            {"intermediate_size", "22016"},
                            {"num_hidden_layers", "32"},
                            {"num_attention_heads", "32"},
                            {"num_key_value_heads", "32"},
                            {"max_position_embeddings", "32768"}};
  family.keys.insert({"sliding_window", "layer_types"});
  family.has_window_switch = true;
  family.fixed.erase("layer_types");
  family.fixed.erase("use_sliding_window");
  family.harmless = {"max_window_layers", "use_sliding_window"};
  family.fixed["use_mrope"] = "false";
  return family;
}

}  // namespace muond::families
