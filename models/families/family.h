#pragma once

#include <map>
#include <set>
#include <string_view>

#include "models/families/decoder_spec.h"

namespace muond {

// All that muond knows of one kind of Hugging Face decoder. The daemon reads it too, so it needs no
// LibTorch. Each .cpp file in this folder, but family.cpp, defines the function of its own name.
struct Family {
  // By key, as YAML.
  using Values = std::map<std::string, std::string>;

  // `model_type` in config.json, and `model.type` in a job.
  std::string type;
  // Other values of `model_type` under which the same architecture is published.
  std::set<std::string> published_types;
  // The class that `transformers` loads.
  std::string architecture;
  DecoderSpec spec;

  // The keys of a job's `model` that it takes. They are read from config.json too.
  std::set<std::string> keys{"vocab_size",          "hidden_size",
                             "intermediate_size",   "num_hidden_layers",
                             "num_attention_heads", "max_position_embeddings",
                             "tie_word_embeddings", "initializer_range",
                             "hidden_act",          "attention_dropout",
                             "pad_token_id",        "bos_token_id",
                             "eos_token_id",        "lora"};
  // Where they differ from those of job.proto.
  Values defaults;
  // What `transformers` assumes for a key that config.json lacks, where a job would assume
  // otherwise.
  Values config_defaults;
  // Keys of config.json that change the maths, with the one value that is implemented.
  Values fixed{{"add_cross_attention", "false"},  {"is_causal", "true"},
               {"layer_types", "full_attention"}, {"partial_rotary_factor", "1"},
               {"quantization_config", "null"},   {"use_sliding_window", "false"}};
  // Keys of config.json that only this family has, and that do not change training.
  std::set<std::string> harmless;
  // Whether config.json goes by the keys' aliases, such as `n_embd`.
  bool config_uses_aliases = false;
  // Whether config.json's window acts only under `use_sliding_window`.
  bool has_window_switch = false;
};

namespace families {
#define MUOND_FAMILY(name) Family name();
#include "families.inc"
#undef MUOND_FAMILY
}  // namespace families

// In the order of their names.
[[nodiscard]] const std::vector<Family>& all_families();

// Null if there is none.
[[nodiscard]] const Family* find_family(std::string_view type);

}  // namespace muond
