#include "core/comm/communicator.h"

#include <ATen/ops/tensor.h>

#include <cstring>

namespace muond {

std::vector<std::int64_t> sum(Communicator& comm, std::span<const std::int64_t> values) {
  const at::Tensor total = comm.sum(at::tensor(at::IntArrayRef(values.data(), values.size())));
  const auto* first = total.const_data_ptr<std::int64_t>();
  return {first, first + total.numel()};
}

// Each rank writes its own stretch of a buffer of zeros, so the sum is the concatenation.
std::vector<std::string> all_gather(Communicator& comm, const std::string& text) {
  std::vector<std::int64_t> sizes(comm.world_size());
  sizes[comm.rank()] = std::ssize(text);
  sizes = sum(comm, sizes);

  std::vector<std::size_t> starts{0};
  for (const std::int64_t size : sizes) starts.push_back(starts.back() + size);
  std::vector<std::int64_t> words(starts.back() / sizeof(std::int64_t) + 1);
  std::memcpy(reinterpret_cast<char*>(words.data()) + starts[comm.rank()], text.data(),
              text.size());
  words = sum(comm, words);

  std::vector<std::string> texts;
  texts.reserve(sizes.size());
  for (std::size_t rank = 0; rank < sizes.size(); ++rank) {
    texts.emplace_back(reinterpret_cast<const char*>(words.data()) + starts[rank], sizes[rank]);
  }
  return texts;
}

}  // namespace muond
