#include "muond/optimizer.h"

#include <ATen/ops/empty_like.h>

#include "core/base/require.h"
#include "core/comm/single_rank.h"
#include "core/optim/checks.h"
#include "core/session.h"

namespace muond {
namespace {

void check_weights(const std::vector<ParameterSpec>& specs,
                   const std::vector<at::Tensor>& weights) {
  require(!weights.empty() && std::ranges::all_of(weights, &at::Tensor::defined),
          "there must be a weight for each spec, and at least one");
  require(specs.size() == weights.size(), "there are ", specs.size(), " specs for ", weights.size(),
          " weights");
  const at::Tensor& first = weights.front();
  for (std::size_t index = 0; const at::Tensor& weight : weights) {
    const ParameterSpec& spec = specs[index++];
    require(weight.sizes() == spec.shape && weight.is_contiguous(), spec.name,
            " must be contiguous, with the shape ", shape_text(spec.shape));
    require(weight.device() == first.device() && weight.dtype() == first.dtype() &&
                (weight.dtype() == at::kFloat || weight.dtype() == at::kBFloat16),
            spec.name, " must be FP32 or BF16, with the type and device of ", specs[0].name);
  }
  require(first.is_cpu() || first.is_cuda(),
          "the weights must be on the CPU or a CUDA device, not on ", first.device());
}

// The tensor itself, unless its elements move.
at::Tensor as_rows(const Parameter& parameter, const at::Tensor& stored) {
  if (!parameter.order.moves_elements()) return stored;
  at::Tensor rows = at::empty_like(stored);
  parameter.order.to_rows(stored, rows);
  return rows;
}

}  // namespace

struct Optimizer::Parts {
  // Brings the session's rows to the weights of which they are a reordered copy.
  void write_back() const {
    for (std::size_t index = 0; const Parameter& parameter : session->parameters()) {
      if (parameter.order.moves_elements()) parameter.order.to_stored(rows[index], weights[index]);
      ++index;
    }
  }

  SingleRank alone;
  Communicator* comm = nullptr;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> rows;
  std::unique_ptr<Session> session;
};

Optimizer::Optimizer(const std::vector<ParameterSpec>& specs,
                     const std::vector<at::Tensor>& weights, const OptimizerSettings& settings,
                     const RoutingSettings& routing, Communicator* comm)
    : parts_(std::make_unique<Parts>()) {
  check_weights(specs, weights);
  check_specs(specs);
  check_settings(settings, routing);
  std::vector<Parameter> parameters = route_parameters(specs, routing);
  parts_->comm = comm != nullptr ? comm : &parts_->alone;
  for (std::size_t index = 0; const at::Tensor& weight : weights)
    parts_->rows.push_back(
        as_rows(parameters[index++], parts_->weights.emplace_back(weight.detach())));
  parts_->session = std::make_unique<Session>(
      std::move(parameters), SessionSettings{settings, detect_hardware(weights.front().device())},
      *parts_->comm, parts_->rows);
  parts_->session->start_from(parts_->rows);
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
    lane[i] = as_rows(session.parameters()[i], gradients[i].detach().to(at::kFloat).contiguous());
  }
  session.add_round(lane);
  const StepReport report = session.step({lr_muon, lr_adamw});
  parts_->write_back();
  Step result{report.grad_norm};
  for (const int index : report.non_finite) result.non_finite.push_back(name(index));
  return result;
}

Optimizer::State Optimizer::state() const {
  return to_tensor_map(parts_->session->save(), parts_->comm->rank(),
                       parts_->session->plan().settings.optimizer.dialect);
}

void Optimizer::load(const State& state) {
  parts_->session->load([&]() -> const State& { return state; });
  parts_->write_back();
}

}  // namespace muond
