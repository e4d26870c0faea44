#include "models/workload.h"

#include <ATen/Context.h>

#include <numeric>

#include "core/base/fail.h"
#include "core/base/hash.h"
#include "core/kernels/staging.h"

namespace muond {

void Pass::add_gradient(int parameter, const at::Tensor& gradient) const {
  at::Tensor& sum = sums[parameter];
  // A sum is added to in place, and autograd may give two parameters one gradient.
  sum = sum.defined() ? sum.add_(gradient)
                      : gradient.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true,
                                    at::MemoryFormat::Contiguous);
}

void PassResult::log_loss_of(const std::string& source) {
  if (!source.empty()) scalars[source + "/loss"] = {loss.item<double>() / targets, targets};
}

void PassResult::fetch_later() {
  if (loss.defined()) loss = muond::fetch_later(loss);
  for (auto& [name, note] : notes) note = muond::fetch_later(note);
  for (auto& [number, values] : buffers) values = muond::fetch_later(values);
}

std::vector<std::vector<int>> Workload::stages() const {
  std::vector<int> all(parameters().size());
  std::iota(all.begin(), all.end(), 0);
  return {all};
}

PassResult Workload::validate(Pass& /*pass*/) const {
  throw std::logic_error("this model has no validation batches");
}

PassResult Workload::score_sample(Pass& /*pass*/, std::int64_t /*sample*/) const {
  throw std::logic_error("this model has no samples");
}

std::int64_t Workload::next_token(Pass& /*pass*/, std::span<const std::int64_t> /*tokens*/) const {
  throw std::logic_error("this is no language model");
}

void seed_dropout(at::Device device, std::uint64_t seed, std::int64_t micro_batch,
                  std::int64_t stage) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  generator.set_current_seed(hash64(fmt::format("dropout/{}/{}", micro_batch, stage), seed));
}

}  // namespace muond
