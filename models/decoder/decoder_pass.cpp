#include "models/decoder/decoder_pass.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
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

// The weights that a stage trains.
std::vector<at::Tensor> trained_weights(const DecoderLayout& layout, const Pass& pass, int stage) {
  std::vector<at::Tensor> trained;
  for (const int index : layout.stages[stage]) {
    if (!pass.sums.empty() && pass.weights[index].requires_grad())
      trained.push_back(pass.weights[index]);
  }
  return trained;
}

// By input, or undefined. A matrix's is not among them: its operator adds it to the sum.
std::vector<at::Tensor> go_back(const Decoder& decoder, const std::vector<at::Tensor>& outputs,
                                const std::vector<at::Tensor>& seeds,
                                std::vector<at::Tensor> inputs) {
  // Autograd would hand a GPU's work to a thread of its own, which may not use the communicator.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  });
  state.set_multithreading_enabled(false);
  const std::size_t count = inputs.size();
  if (decoder.anchor().defined()) inputs.push_back(decoder.anchor());
  std::vector<at::Tensor> found =
      torch::autograd::grad(outputs, inputs, seeds, /*retain_graph=*/false, /*create_graph=*/false,
                            /*allow_unused=*/true);
  found.resize(count);
  return found;
}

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
    current.is_trained =
        current.input.requires_grad() || !trained_weights(layout_, pass_, stage).empty();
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
    std::vector<at::Tensor> inputs = trained_weights(layout_, pass_, stage);
    if (current.input.requires_grad()) inputs.push_back(current.input);

    const std::vector<at::Tensor> found = go_back(decoder_, outputs, seeds, std::move(inputs));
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

void serve_decoder(const LanguageSpec& spec, const DecoderLayout& layout, Pass& pass) {
  const Decoder decoder(layout, pass, 1, {});
  // By stage, for those that the others go back through.
  std::map<int, at::Tensor, std::greater<>> results;
  bool is_trained = !trained_weights(layout, pass, 0).empty();
  for (int stage = 1; stage <= std::ssize(layout.layers); ++stage) {
    is_trained = is_trained || !trained_weights(layout, pass, stage).empty();
    if (!layout.layers[stage - 1].router) continue;
    pass.forward(stage);
    const c10::AutoGradMode keep_graph(is_trained && !spec.activation_checkpointing);
    const at::Tensor result = decoder.serve_experts(stage - 1);
    if (is_trained) results[stage] = result;
  }
  for (auto& [stage, result] : results) {
    pass.backward(stage);
    if (!result.requires_grad()) result = decoder.serve_experts(stage - 1);
    std::ignore =
        go_back(decoder, {result}, {result.detach()}, trained_weights(layout, pass, stage));
    result.reset();
  }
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
