#include "models/workload.h"

#include <ATen/Context.h>

#include <numeric>

#include "core/base/fail.h"
#include "core/base/hash.h"

namespace muond {

std::vector<std::vector<int>> Workload::stages() const {
  std::vector<int> all(parameters().size());
  std::iota(all.begin(), all.end(), 0);
  return {all};
}

std::unique_ptr<Pass> Workload::validation_pass(std::int64_t /*index*/,
                                                std::span<const at::Tensor> /*weights*/) const {
  throw std::logic_error("this model has no validation batches");
}

void seed_dropout(at::Device device, std::uint64_t seed, std::int64_t micro_batch,
                  std::int64_t stage) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  generator.set_current_seed(hash64(fmt::format("dropout/{}/{}", micro_batch, stage), seed));
}

}  // namespace muond
