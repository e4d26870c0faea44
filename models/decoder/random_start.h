#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "models/decoder/decoder_layout.h"

namespace muond {

// A model's random initial weights. They come in blocks, each seeded by the parameter's name and
// its own place, so a rank draws only what it owns and gets the same values on any partition.
class RandomStart {
 public:
  static constexpr std::int64_t kBlock = 16384;

  RandomStart(std::uint64_t seed, const std::vector<ParameterSpec>& parameters);

  [[nodiscard]] at::Tensor values(const std::string& name, const DecoderLayout::Start& start,
                                  std::int64_t first, std::int64_t count) const;

 private:
  // By parameter and block. No two are equal.
  std::map<std::string, std::vector<std::uint32_t>> seeds_;
};

}  // namespace muond
