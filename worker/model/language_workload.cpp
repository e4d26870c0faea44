#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "common/hash.h"
#include "worker/data/text_dataset.h"
#include "worker/model/llama.h"
#include "worker/model/workload.h"

namespace muond {
namespace {

// Normal numbers come in blocks, each seeded by the parameter's name and its own place, so a rank
// draws only what it owns and gets the same values on any partition.
at::Tensor normal_values(std::uint64_t seed, const std::string& name, double deviation,
                         std::int64_t first, std::int64_t count) {
  constexpr std::int64_t kBlock = 16384;
  std::vector<at::Tensor> blocks;
  for (std::int64_t block = first / kBlock; block * kBlock < first + count; ++block) {
    const at::Generator generator =
        at::detail::createCPUGenerator(hash64(name + "/" + std::to_string(block), seed));
    blocks.push_back(at::empty({kBlock}, at::kFloat).normal_(0, deviation, generator));
  }
  return at::cat(blocks).narrow(0, first % kBlock, count);
}

// Next-token prediction.
class LanguageWorkload final : public Workload {
 public:
  explicit LanguageWorkload(const v1::Job& job) : job_(job), model_(job.model()), data_(job) {}

  [[nodiscard]] const std::vector<ParameterSpec>& parameters() const override {
    return model_.parameters();
  }

  [[nodiscard]] at::Tensor initial_values(int parameter, std::int64_t first,
                                          std::int64_t count) const override {
    const ParameterSpec& spec = parameters()[parameter];
    if (spec.role == Role::kNorm || spec.role == Role::kBias) {
      return at::full({count}, spec.role == Role::kNorm ? 1 : 0, at::kFloat);
    }
    return normal_values(job_.training().seed(), spec.name, job_.model().initializer_range(), first,
                         count);
  }

  [[nodiscard]] std::string data_digest() const override { return data_.digest(); }
  [[nodiscard]] int lanes() const override { return job_.training().lanes(); }

  [[nodiscard]] std::int64_t targets_per_step() const override {
    return std::int64_t{job_.training().batch_size()} * job_.data().sequence_length();
  }

  [[nodiscard]] LaneResult run_lane(std::int64_t step, int lane,
                                    std::span<const at::Tensor> weights) const override {
    std::vector<at::Tensor> trainable;
    std::ranges::copy_if(weights, std::back_inserter(trainable), &at::Tensor::requires_grad);

    LaneResult result{std::vector<at::Tensor>(weights.size()), {}};
    const std::int64_t micro_batches =
        job_.training().batch_size() / job_.training().micro_batch_size();
    for (std::int64_t index = lane; index < micro_batches; index += lanes()) {
      const at::Tensor loss =
          summed_loss(weights, data_.training_batch((step - 1) * micro_batches + index));
      result.losses.push_back(loss.detach());
      const std::vector<at::Tensor> gradients =
          torch::autograd::grad({loss.div(targets_per_step())}, trainable);
      auto gradient = gradients.begin();
      for (std::size_t i = 0; i < weights.size(); ++i) {
        if (!weights[i].requires_grad()) continue;
        at::Tensor& total = result.gradients[i];
        total = total.defined() ? total.add_(*gradient) : gradient->to(at::kFloat);
        ++gradient;
      }
    }
    return result;
  }

  [[nodiscard]] std::int64_t validation_batches() const override {
    return data_.validation_batches();
  }
  [[nodiscard]] std::int64_t validation_targets() const override {
    return data_.validation_targets();
  }

  [[nodiscard]] double validation_loss(std::int64_t batch,
                                       std::span<const at::Tensor> weights) const override {
    const c10::NoGradGuard no_gradients;
    return summed_loss(weights, data_.validation_batch(batch)).item<double>();
  }

 private:
  [[nodiscard]] at::Tensor summed_loss(std::span<const at::Tensor> weights,
                                       const TokenBatch& batch) const {
    const at::Device device = weights.front().device();
    const at::Tensor logits = model_.logits(weights, batch.inputs.to(device)).to(at::kFloat);
    return at::cross_entropy_loss(logits.flatten(0, 1), batch.targets.to(device).flatten(), {},
                                  at::Reduction::Sum, kNoTarget);
  }

  v1::Job job_;
  Llama model_;
  TextDataset data_;
};

}  // namespace

std::unique_ptr<Workload> make_language_workload(const v1::Job& job) {
  return std::make_unique<LanguageWorkload>(job);
}

}  // namespace muond
