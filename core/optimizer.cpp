#include "muond/optimizer.h"

#include "core/base/require.h"
#include "core/comm/single_rank.h"
#include "core/optim/checks.h"
#include "core/session.h"

namespace muond {

OptimizerSettings torch_settings() { return preset(Dialect::kTorch).settings; }

struct Optimizer::Parts {
  SingleRank alone;
  Communicator* comm = nullptr;
  std::vector<at::Tensor> weights;
  Dialect dialect{};
  std::optional<Session> session;
};

Optimizer::Optimizer(const std::vector<ParameterSpec>& specs,
                     const std::vector<at::Tensor>& weights, const OptimizerSettings& settings,
                     const RoutingSettings& routing, Communicator* comm)
    : parts_(std::make_unique<Parts>()) {
  require(!weights.empty() && std::ranges::all_of(weights, &at::Tensor::defined),
          "there must be a weight for each spec, and at least one");
  parts_->comm = comm != nullptr ? comm : &parts_->alone;
  parts_->dialect = settings.dialect;
  for (const at::Tensor& weight : weights) parts_->weights.push_back(weight.detach());
  parts_->session.emplace(
      specs, SessionSettings{settings, routing, detect_hardware(weights.front().device())},
      *parts_->comm, parts_->weights);
  parts_->session->start_from(parts_->weights);
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Optimizer::Step Optimizer::step(const std::vector<at::Tensor>& gradients, double lr_muon,
                                double lr_adamw) {
  Session& session = *parts_->session;
  const auto name = [&](std::size_t index) { return session.parameters()[index].spec.name; };
  // The rates are checked before `add_round`, so that a refused call leaves no gradients behind.
  check_rate("lr_muon", lr_muon);
  check_rate("lr_adamw", lr_adamw);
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
  session.add_round(lane);
  const StepReport report = session.step({lr_muon, lr_adamw});
  Step result{report.grad_norm};
  for (const int index : report.non_finite) result.non_finite.push_back(name(index));
  return result;
}

Optimizer::State Optimizer::state() const {
  return to_tensor_map(parts_->session->save(), parts_->comm->rank(), parts_->dialect);
}

void Optimizer::load(const State& state) {
  parts_->session->load([&]() -> const State& { return state; });
}

}  // namespace muond
