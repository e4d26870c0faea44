#include "models/decoder/decoder_pass.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <numeric>

#include "core/kernels/staging.h"
#include "models/decoder/decoder.h"
#include "models/qk_clip.h"

namespace muond {
namespace {

// A batch without the work that conversations do not need: they are joined into one sequence with
// no padding, and only their targets reach the head.
struct LeanBatch {
  explicit LeanBatch(const TokenBatch& batch) : inputs(batch.inputs), targets(batch.targets) {
    if (batch.lengths.empty()) return;
    std::vector<at::Tensor> all_inputs;
    std::vector<at::Tensor> all_targets;
    for (std::int64_t row = 0; const std::vector<std::int64_t>& lengths : batch.lengths) {
      const std::int64_t used = std::reduce(lengths.begin(), lengths.end());
      all_inputs.push_back(inputs[row].narrow(0, 0, used));
      all_targets.push_back(targets[row++].narrow(0, 0, used));
      parts.insert(parts.end(), lengths.begin(), lengths.end());
    }
    inputs = at::cat(all_inputs).unsqueeze(0);
    targets = at::cat(all_targets);
    places = targets.ne(kNoTarget).nonzero().flatten();
    targets = targets.index_select(0, places);
  }

  // The inputs, as Decoder takes them.
  at::Tensor inputs;
  at::Tensor targets;
  at::Tensor places;
  std::vector<std::int64_t> parts;
};

class DecoderPass {
 public:
  DecoderPass(const LanguageSpec& spec, const DecoderLayout& layout, const LeanBatch& batch,
              Pass& pass)
      : spec_(spec),
        layout_(layout),
        pass_(pass),
        weights_(pass.weights),
        training_(!pass.sums.empty()),
        decoder_(layout, pass, batch.inputs.size(1), batch.parts),
        tokens_(batch.inputs.numel()),
        targets_(send_to(weights_.front().device(), batch.targets)),
        stages_(layout.stages.size()) {
    stages_.front().input = send_to(targets_.device(), batch.inputs);
    if (batch.places.defined()) places_ = send_to(targets_.device(), batch.places);
    result_.targets = batch.targets.ne(kNoTarget).sum().item<double>();
  }

  PassResult run() {
    const auto count = static_cast<int>(stages_.size());
    for (int stage = 0; stage < count; ++stage) forward(stage);
    for (int stage = count - 1; training_ && stage >= 0; --stage) backward(stage);
    return result_;
  }

 private:
  struct Stage {
    at::Tensor input;
    Decoder::LayerOutput output;
    // It, or a stage before it, has a weight to train.
    bool is_trained = false;
  };

  void forward(int stage) {
    pass_.forward(stage);
    RECORD_USER_SCOPE("forward");
    Stage& current = stages_[stage];
    const bool is_last = stage + 1 == std::ssize(stages_);
    current.is_trained = training_ && (current.input.requires_grad() ||
                                       std::ranges::any_of(layout_.stages[stage], [&](int index) {
                                         return weights_[index].requires_grad();
                                       }));
    const c10::AutoGradMode keep_graph(current.is_trained &&
                                       (is_last || !spec_.activation_checkpointing));
    compute(stage, training_ && (pass_.step.is_measured || spec_.qk_clip));
    if (current.output.largest_logits.defined()) logits_.push_back(current.output.largest_logits);
    if (is_last) {
      conclude();
      return;
    }
    stages_[stage + 1].input = current.output.hidden.detach().set_requires_grad(current.is_trained);
    if (!current.is_trained) current.input = current.output.hidden = at::Tensor();
  }

  void backward(int stage) {
    Stage& current = stages_[stage];
    if (!current.is_trained) return;
    pass_.backward(stage);
    RECORD_USER_SCOPE("backward");
    const std::vector<int>& parameters = layout_.stages[stage];
    if (!current.output.hidden.requires_grad()) compute(stage, /*measure_logits=*/false);

    std::vector<at::Tensor> outputs{current.output.hidden};
    std::vector<at::Tensor> seeds{std::exchange(upstream_, {})};
    if (const at::Tensor& sums = current.output.router_probabilities;
        sums.defined() && sums.requires_grad()) {
      outputs.push_back(sums);
      seeds.push_back(router_seed_);
    }
    std::vector<at::Tensor> inputs;
    for (const int index : parameters) {
      if (weights_[index].requires_grad()) inputs.push_back(weights_[index]);
    }
    if (current.input.requires_grad()) inputs.push_back(current.input);

    // A matrix's gradient is not among these: its operator has added it to the sum.
    const std::vector<at::Tensor> found =
        torch::autograd::grad(outputs, inputs, seeds, /*retain_graph=*/false,
                              /*create_graph=*/false, /*allow_unused=*/true);
    auto next = found.begin();
    for (const int index : parameters) {
      if (!weights_[index].requires_grad()) continue;
      if (const at::Tensor& gradient = *next++; gradient.defined())
        pass_.add_gradient(index, gradient);
    }
    if (next != found.end()) upstream_ = *next;
    current = {};
  }

  void compute(int stage, bool measure_logits) {
    Stage& current = stages_[stage];
    if (training_) seed_dropout(targets_.device(), spec_.batching.seed, pass_.index, stage);
    if (stage == 0) {
      current.output.hidden = decoder_.embed(current.input);
    } else if (stage + 1 < std::ssize(stages_)) {
      current.output = decoder_.layer(stage - 1, current.input, measure_logits);
    } else {
      current.output.hidden = decoder_.loss(current.input, targets_, places_);
    }
  }

  void conclude() {
    result_.loss = stages_.back().output.hidden.detach();
    if (!logits_.empty()) result_.notes[kLargestLogits] = at::stack(logits_);
    if (!training_) return;
    upstream_ = result_.loss.new_ones({});

    // As in `transformers`, the balancing loss pools all layers: it is the expert count times the
    // dot product of each expert's share of the choices with its mean probability.
    std::vector<at::Tensor> counts;
    std::vector<at::Tensor> probabilities;
    for (const Stage& stage : stages_) {
      if (!stage.output.router_counts.defined()) continue;
      counts.push_back(stage.output.router_counts);
      if (!layout_.spec.has_router_bias())
        probabilities.push_back(stage.output.router_probabilities.detach());
    }
    if (counts.empty()) return;
    const at::Tensor by_layer = result_.notes[kExpertCounts] = at::stack(counts);
    if (probabilities.empty()) return;
    const double rows = static_cast<double>(tokens_ * std::ssize(counts));
    const at::Tensor slopes = by_layer.sum(0)
                                  .to(at::kFloat)
                                  .mul(static_cast<double>(layout_.spec.experts) / (rows * rows));
    result_.notes[kBalancingLoss] = at::stack(probabilities).sum(0).mul(slopes).sum();
    // Multiplied by the count of targets, because the step divides all gradients by it.
    router_seed_ = slopes.mul(layout_.spec.balancing_weight * result_.targets);
  }

  const LanguageSpec& spec_;
  const DecoderLayout& layout_;
  Pass& pass_;
  std::span<const at::Tensor> weights_;
  bool training_;
  Decoder decoder_;
  std::int64_t tokens_;
  at::Tensor targets_;
  at::Tensor places_;
  std::vector<Stage> stages_;
  std::vector<at::Tensor> logits_;
  PassResult result_;
  // The gradients of the next stage to go back through: of its output, and of its router's sums.
  at::Tensor upstream_;
  at::Tensor router_seed_;
};

}  // namespace

PassResult run_decoder(const LanguageSpec& spec, const DecoderLayout& layout,
                       const TokenBatch& batch, Pass& pass) {
  return DecoderPass(spec, layout, LeanBatch(batch), pass).run();
}

std::int64_t predict_token(const DecoderLayout& layout, std::span<const std::int64_t> tokens,
                           Pass& pass) {
  const c10::NoGradGuard no_graph;
  const Decoder decoder(layout, pass, std::ssize(tokens), {});
  const at::Tensor given = at::tensor(at::IntArrayRef(tokens.data(), tokens.size()));
  at::Tensor x = decoder.embed(send_to(pass.weights.front().device(), given.unsqueeze(0)));
  const auto last = static_cast<int>(layout.stages.size()) - 1;
  for (int stage = 1; stage < last; ++stage) {
    pass.forward(stage);
    x = decoder.layer(stage - 1, x, /*measure_logits=*/false).hidden;
  }
  pass.forward(last);
  return decoder.last_logits(x).cpu().argmax().item<std::int64_t>();
}

}  // namespace muond
