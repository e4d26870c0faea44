#include "models/families/family.h"

namespace muond::families {

Family mistral() {
  Family family = llama();
  family.type = "mistral";
  family.architecture = "MistralForCausalLM";
  family.keys.erase("attention_bias");
  family.keys.erase("mlp_bias");
  family.keys.insert("sliding_window");
  family.config_defaults["intermediate_size"] = "14336";
  family.config_defaults["num_key_value_heads"] = "8";
  family.config_defaults["max_position_embeddings"] = "131072";
  family.config_defaults["sliding_window"] = "4096";
  // With this key, `transformers` loads the folder as another family.
  family.fixed["layer_types"] = "null";
  return family;
}

}  // namespace muond::families
