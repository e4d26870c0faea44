#include "muond/optimizer.h"

#include <ATen/ops/from_blob.h>

#include "core/base/error.h"
#include "core/session.h"

namespace muond {
namespace {

class SingleRank final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int world_size() const override { return 1; }

  void begin_exchange(std::span<const Transfer> sends,
                      std::span<const Transfer> receives) override {
    const auto bytes = [](const Transfer& own) { return own.data.view(-1).view(at::kByte); };
    for (std::size_t i = 0; i < sends.size(); ++i) bytes(receives[i]).copy_(bytes(sends[i]));
  }
  void finish_exchanges() override {}

  [[nodiscard]] at::Tensor sum(const at::Tensor& values) override { return values.cpu().clone(); }
};

template <typename... Words>
void require(bool condition, const Words&... message) {
  if (!condition) throw Error(ErrorKind::kInvalid, c10::str(message...));
}

// Views of all that a rank remembers.
Optimizer::State views_of(ShardedOptimizer& optimizer) {
  Optimizer::State views;
  const auto name = [&](std::size_t index) { return optimizer.parameters()[index].spec.name; };
  for (const StateRows& own : optimizer.state().rows(optimizer.plan())) {
    views[c10::str(own.kind, "/", name(own.parameter), "/", own.first_row)] = own.values;
  }
  for (std::size_t index = 0; SharedState& shared : optimizer.state().shared) {
    views["updates/" + name(index)] = at::from_blob(&shared.updates, {1}, at::kLong);
    if (std::vector<float>& scores = shared.magma_scores; !scores.empty()) {
      views["magma_scores/" + name(index)] =
          at::from_blob(scores.data(), {std::ssize(scores)}, at::kFloat);
    }
    ++index;
  }
  return views;
}

}  // namespace

OptimizerSettings torch_settings() {
  return {.muon = {.weight_decay = 0.1,
                   .momentum = 0.95,
                   .nesterov = true,
                   .rms_coefficient = 0.2,
                   .ns_steps = 5,
                   .eps = 1e-7},
          .adam = {.beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 0.01}};
}

struct Optimizer::Parts {
  SingleRank alone;
  std::vector<at::Tensor> weights;
  std::optional<ShardedOptimizer> optimizer;
};

Optimizer::Optimizer(const std::vector<ParameterSpec>& specs,
                     const std::vector<at::Tensor>& weights, const OptimizerSettings& settings,
                     const RoutingSettings& routing, Communicator* comm)
    : parts_(std::make_unique<Parts>()) {
  require(!specs.empty() && specs.size() == weights.size(), "there are ", specs.size(),
          " specs for ", weights.size(), " weights");
  require(routing.dialect == settings.dialect, "the settings and the routing differ in dialect");
  const at::Tensor& first = weights.front();
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const at::Tensor& weight = parts_->weights.emplace_back(weights[i].detach());
    require(weight.sizes() == specs[i].shape && weight.is_contiguous(), specs[i].name,
            " must be contiguous, with the shape ", shape_text(specs[i].shape));
    require(weight.device() == first.device() && weight.dtype() == first.dtype() &&
                (weight.dtype() == at::kFloat || weight.dtype() == at::kBFloat16),
            specs[i].name, " must be FP32 or BF16, with the type and device of ", specs[0].name);
  }

  Communicator& world = comm != nullptr ? *comm : parts_->alone;
  const NsHardware hardware = detect_hardware(first.device());
  const std::vector<Parameter> parameters = route_parameters(specs, routing);
  const PlanOptions options = plan_options(settings, hardware, world.world_size(), Layout::kOwner);
  ShardedOptimizer& optimizer = parts_->optimizer.emplace(
      settings, hardware, parameters, plan_optimizer(parameters, options), world, parts_->weights);
  for (const StateRows& own : optimizer.state().rows(optimizer.plan())) {
    if (own.kind != kMasterKind) continue;
    const at::Tensor rows = parts_->weights[own.parameter].view({-1, own.values.size(1)});
    own.values.copy_(rows.narrow(0, own.first_row, own.values.size(0)));
  }
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Optimizer::Step Optimizer::step(const std::vector<at::Tensor>& gradients, double lr_muon,
                                double lr_adamw) {
  ShardedOptimizer& optimizer = *parts_->optimizer;
  const auto name = [&](std::size_t index) { return optimizer.parameters()[index].spec.name; };
  require(gradients.size() == parts_->weights.size(), "there are ", gradients.size(),
          " gradients for ", parts_->weights.size(), " weights");
  std::vector<at::Tensor> lane(gradients.size());
  for (std::size_t i = 0; i < lane.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const at::Tensor& weight = parts_->weights[i];
    require(gradients[i].sizes() == weight.sizes() && gradients[i].device() == weight.device(),
            "the gradient of ", name(i), " differs from it in shape or device");
    lane[i] = gradients[i].detach().to(at::kFloat).contiguous();
  }
  optimizer.add_round(lane, optimizer.plan().world_size);
  const StepReport report = optimizer.step({lr_muon, lr_adamw});
  Step result{report.grad_norm};
  for (const int index : report.non_finite) result.non_finite.push_back(name(index));
  return result;
}

Optimizer::State Optimizer::state() const {
  State copies = views_of(*parts_->optimizer);
  for (auto& [key, values] : copies) values = values.clone();
  return copies;
}

void Optimizer::load(const State& state) {
  const State views = views_of(*parts_->optimizer);
  require(state.size() == views.size(), "the state has ", state.size(), " tensors, not ",
          views.size(), "; is it of another model, rank or rank count?");
  for (const auto& [key, view] : views) {
    require(state.contains(key) && state.at(key).sizes() == view.sizes(), "the state lacks ", key,
            " with the shape ", view.sizes());
  }
  for (const auto& [key, view] : views) view.copy_(state.at(key));
  parts_->optimizer->publish_masters();
}

}  // namespace muond
