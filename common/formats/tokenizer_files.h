#pragma once

#include <array>

namespace muond {

// What `transformers` may read of a folder for its tokenizer.
inline constexpr std::array kTokenizerFiles{
    "added_tokens.json", "additional_chat_templates", "chat_template.jinja",   "chat_template.json",
    "merges.txt",        "special_tokens_map.json",   "spiece.model",          "tekken.json",
    "tokenizer.json",    "tokenizer.model",           "tokenizer_config.json", "vocab.json",
    "vocab.txt"};

// What it reads there beside the model's own config.
inline constexpr std::array kModelConfigFiles{"generation_config.json", "preprocessor_config.json",
                                              "processor_config.json",
                                              "video_preprocessor_config.json"};

}  // namespace muond
