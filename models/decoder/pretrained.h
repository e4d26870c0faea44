#pragma once

#include <deque>
#include <optional>

#include "core/base/hash.h"
#include "models/data/safetensors.h"
#include "models/decoder/decoder_layout.h"

namespace muond {

// The weights in a Hugging Face folder, mapped.
class Pretrained {
 public:
  // Throws kInvalid, naming each weight of `layout` that is missing or has another shape, and each
  // stored one that it has no place for.
  Pretrained(const fs::path& folder, const DecoderLayout& layout);

  // `parameter` must be no adapter. It reads only the range, but all of a matrix that is stored
  // transposed.
  [[nodiscard]] at::Tensor read(int parameter, std::int64_t first, std::int64_t count) const;
  [[nodiscard]] at::Tensor router_bias(std::size_t number) const;

  [[nodiscard]] bool is_bf16() const;
  void add_to_digest(Hasher& digest) const;
  // Unlike that one, it covers every byte.
  [[nodiscard]] std::string digest() const;

 private:
  struct Source {
    std::optional<SafetensorsFile::Entry> entry;
    bool is_transposed = false;
  };

  std::deque<SafetensorsFile> files_;
  std::vector<Source> sources_;
  std::vector<SafetensorsFile::Entry> router_biases_;
};

}  // namespace muond
