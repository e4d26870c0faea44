#include "models/decoder/random_start.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <unordered_set>

#include "core/base/hash.h"

namespace muond {

// The generator takes 32 bits of a seed, so in a model of a billion weights some blocks' hashes
// coincide. The later block then takes the next seed that is free.
RandomStart::RandomStart(std::uint64_t seed, const std::vector<ParameterSpec>& parameters) {
  std::unordered_set<std::uint32_t> taken;
  for (const ParameterSpec& parameter : parameters) {
    std::vector<std::uint32_t>& seeds = seeds_[parameter.name];
    while (std::ssize(seeds) * kBlock < c10::multiply_integers(parameter.shape)) {
      auto word = static_cast<std::uint32_t>(
          hash64(parameter.name + "/" + std::to_string(seeds.size()), seed));
      while (!taken.insert(word).second) ++word;
      seeds.push_back(word);
    }
  }
}

at::Tensor RandomStart::values(const std::string& name, const DecoderLayout::Start& start,
                               std::int64_t first, std::int64_t count) const {
  std::vector<at::Tensor> blocks;
  for (std::int64_t block = first / kBlock; block * kBlock < first + count; ++block) {
    const at::Generator generator = at::detail::createCPUGenerator(seeds_.at(name).at(block));
    const at::Tensor& values = blocks.emplace_back(at::empty({kBlock}, at::kFloat));
    start.kind == DecoderLayout::Start::Kind::kNormal
        ? values.normal_(0, start.size, generator)
        : values.uniform_(-start.size, start.size, generator);
  }
  return at::cat(blocks).narrow(0, first % kBlock, count);
}

}  // namespace muond
