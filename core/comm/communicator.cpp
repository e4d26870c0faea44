#include "core/comm/communicator.h"

#include <ATen/ops/tensor.h>

#include <cstring>
#include <filesystem>

#include "core/base/error.h"
#include "core/ops/exact_sum.h"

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

std::vector<std::string> agree(Communicator& comm, const std::function<std::string()>& work) {
  // The first byte tells a result from each kind of error.
  constexpr char kSuccess = '+';
  std::string own_text;
  try {
    own_text = kSuccess + work();
  } catch (const Error& error) {
    own_text = static_cast<char>(error.kind()) + std::string(error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    own_text = static_cast<char>(Error(error).kind()) + std::string(error.what());
  }
  std::vector<std::string> results = all_gather(comm, own_text);
  for (std::string& result : results) {
    if (result.front() != kSuccess)
      throw Error(static_cast<ErrorKind>(result.front()), result.substr(1));
    result.erase(0, 1);
  }
  return results;
}

double exact_total(Communicator& comm, std::span<const double> terms) {
  std::vector<std::int64_t> words(exact_sum::kWords);
  for (const double term : terms) exact_sum::add_to(words.data(), term);
  return exact_sum::value(sum(comm, words).data());
}

}  // namespace muond
