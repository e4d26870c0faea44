#include "models/decoder/decoder_pass.h"

#include <ATen/ops/full_like.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "models/decoder/decoder.h"

namespace muond {
namespace {

class DecoderPass final : public Pass {
 public:
  DecoderPass(const LanguageSpec& spec, const DecoderLayout& layout,
              std::span<const at::Tensor> weights, const TokenBatch& batch,
              DecoderPassOptions options)
      : spec_(spec),
        layout_(layout),
        weights_(weights),
        options_(options),
        decoder_(layout, weights, batch.inputs.size(1), options.training_index.has_value()),
        targets_(batch.targets.to(weights.front().device())),
        stages_(layout.stages.size()) {
    stages_.front().input = batch.inputs.to(targets_.device());
    figures_.targets = batch.targets.ne(kNoTarget).sum().item<double>();
    figures_.data_ms = options.data_ms;
  }

  void forward(int stage) override {
    Stage& own = stages_[stage];
    const bool training = options_.training_index.has_value();
    const bool is_last = stage + 1 == std::ssize(stages_);
    own.is_trained = training && (own.input.requires_grad() ||
                                  std::ranges::any_of(layout_.stages[stage], [&](int index) {
                                    return weights_[index].requires_grad();
                                  }));
    const c10::AutoGradMode keep_graph(own.is_trained &&
                                       (is_last || !spec_.activation_checkpointing));
    run(stage, options_.measure_logits);
    if (own.output.largest_logits.defined()) logits_.push_back(own.output.largest_logits);
    if (is_last) {
      conclude();
      return;
    }
    stages_[stage + 1].input = own.output.hidden.detach().set_requires_grad(own.is_trained);
    if (!own.is_trained) own.input = own.output.hidden = at::Tensor();
  }

  std::vector<at::Tensor> backward(int stage) override {
    Stage& own = stages_[stage];
    const std::vector<int>& parameters = layout_.stages[stage];
    std::vector<at::Tensor> gradients(parameters.size());
    if (!own.is_trained) return gradients;
    if (!own.output.hidden.requires_grad()) run(stage, /*measure_logits=*/false);

    std::vector<at::Tensor> outputs{own.output.hidden};
    std::vector<at::Tensor> seeds{std::exchange(upstream_, {})};
    if (const at::Tensor& sums = own.output.router_probabilities;
        sums.defined() && sums.requires_grad()) {
      outputs.push_back(sums);
      seeds.push_back(router_seed_);
    }
    std::vector<at::Tensor> inputs;
    for (const int index : parameters) {
      if (weights_[index].requires_grad()) inputs.push_back(weights_[index]);
    }
    if (own.input.requires_grad()) inputs.push_back(own.input);

    const std::vector<at::Tensor> found = torch::autograd::grad(outputs, inputs, seeds);
    auto next = found.begin();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (weights_[parameters[i]].requires_grad()) gradients[i] = *next++;
    }
    if (next != found.end()) upstream_ = *next;
    own = {};
    return gradients;
  }

  [[nodiscard]] Figures figures() const override { return figures_; }

 private:
  struct Stage {
    at::Tensor input;
    Decoder::LayerOutput output;
    // It, or a stage before it, has a weight to train.
    bool is_trained = false;
  };

  void run(int stage, bool measure_logits) {
    Stage& own = stages_[stage];
    if (options_.training_index) {
      seed_dropout(targets_.device(), spec_.batching.seed, *options_.training_index, stage);
    }
    if (stage == 0) {
      own.output.hidden = decoder_.embed(own.input);
    } else if (stage + 1 < std::ssize(stages_)) {
      own.output = decoder_.layer(stage - 1, own.input, measure_logits);
    } else {
      own.output.hidden = decoder_.loss(own.input, targets_);
    }
  }

  void conclude() {
    figures_.loss = stages_.back().output.hidden.detach();
    if (!logits_.empty()) figures_.notes[kLargestLogits] = at::stack(logits_);
    if (!options_.training_index) return;
    upstream_ = figures_.loss.new_ones({});

    // As in `transformers`, the balancing loss pools all layers: it is the expert count times the
    // dot product of each expert's share of the choices with its mean probability.
    std::vector<at::Tensor> counts;
    std::vector<at::Tensor> probabilities;
    for (const Stage& stage : stages_) {
      if (!stage.output.router_counts.defined()) continue;
      counts.push_back(stage.output.router_counts);
      probabilities.push_back(stage.output.router_probabilities.detach());
    }
    if (counts.empty()) return;
    const double rows = static_cast<double>(targets_.numel() * std::ssize(counts));
    const at::Tensor slopes = at::stack(counts)
                                  .sum(0)
                                  .to(targets_.device(), at::kFloat)
                                  .mul(static_cast<double>(layout_.spec.experts) / (rows * rows));
    figures_.notes[kBalancingLoss] = at::stack(probabilities).sum(0).mul(slopes).sum();
    // Multiplied by the count of targets, because the step divides all gradients by it.
    router_seed_ = slopes.mul(layout_.spec.balancing_weight * figures_.targets);
  }

  const LanguageSpec& spec_;
  const DecoderLayout& layout_;
  std::span<const at::Tensor> weights_;
  DecoderPassOptions options_;
  Decoder decoder_;
  at::Tensor targets_;
  std::vector<Stage> stages_;
  std::vector<at::Tensor> logits_;
  Figures figures_;
  // The gradients of the next stage to go back through: of its output, and of its router's sums.
  at::Tensor upstream_;
  at::Tensor router_seed_;
};

}  // namespace

std::unique_ptr<Pass> make_decoder_pass(const LanguageSpec& spec, const DecoderLayout& layout,
                                        std::span<const at::Tensor> weights,
                                        const TokenBatch& batch, DecoderPassOptions options) {
  return std::make_unique<DecoderPass>(spec, layout, weights, batch, options);
}

}  // namespace muond
