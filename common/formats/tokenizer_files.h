#pragma once

#include <array>

namespace muond {

// What `transformers` may read of a folder for its tokenizer.
inline constexpr std::array kTokenizerFiles{
    "added_tokens.json", "chat_template.jinja",     "chat_template.json",
    "merges.txt",        "special_tokens_map.json", "tokenizer.json",
    "tokenizer.model",   "tokenizer_config.json",   "vocab.json"};

}  // namespace muond
