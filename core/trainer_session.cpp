#include "core/trainer_session.h"

#include <ATen/ops/where.h>
#include <c10/core/DeviceGuard.h>

#include "core/base/require.h"
#include "core/optim/gradient_norm.h"

namespace muond {
namespace {

using Per = StateKind::Per;

// What the trainer holds for a parameter.
std::vector<StateKind> held_kinds(const SessionPlan& plan, std::size_t index) {
  const Route route = plan.parameters[index].route;
  if (route == Route::kFrozen) return {};
  std::vector<StateKind> kinds = state_kinds(plan.settings.optimizer, route);
  if (plan.settings.trainer_layouts[index].type == at::kFloat)
    std::erase_if(kinds, [](const StateKind& kind) { return kind.name == kMaster.name; });
  return kinds;
}

// The kinds of all routes, in the same order on all ranks.
std::map<std::string_view, StateKind> all_kinds(const OptimizerSettings& settings) {
  std::map<std::string_view, StateKind> kinds;
  for (const Route route : {Route::kMuon, Route::kAdamw}) {
    for (const StateKind& kind : state_kinds(settings, route)) kinds.emplace(kind.name, kind);
  }
  return kinds;
}

// A trainer holds all state in the parameter's shape. A neuron's number stands in each of its
// elements, and a row's numbers for the longer side at its start.
at::Tensor numbers_in(const at::Tensor& rows, const StateKind& kind, const Parameter& parameter) {
  return kind.per == Per::kNeuron ? rows.slice(1, 0, std::nullopt, parameter.neuron_size)
                                  : rows.slice(1, 0, state_width(kind, parameter));
}

}  // namespace

TrainerSession::TrainerSession(std::vector<Parameter> parameters, const SessionSettings& settings,
                               Communicator& comm, at::Device device)
    : plan_(std::move(parameters), settings, comm.world_size()),
      rows_(plan_.shards, plan_.settings.trainer_layouts, comm, device),
      context_{plan_.settings.optimizer, plan_.parameters, plan_.shards, comm, comm, device,
               kernels_for(device),      state_,           rows_,        rows_},
      step_(context_, plan_.step_options()) {}

at::Tensor TrainerSession::begin_step(TrainerTensors tensors) {
  check(tensors);
  const c10::DeviceGuard on_device(context_.device);
  tensors_ = std::move(tensors);
  rows_.collect(tensors_.weights, tensors_.gradients);
  return gradient_squares(context_);
}

StepReport TrainerSession::finish_step(std::span<const Tuning> tunings, const StepExtras& extras,
                                       Communicator* replicas) {
  require(tunings.size() == plan_.parameters.size() && !tensors_.weights.empty(),
          "a step must have begun, and each parameter must have its settings");
  for (std::size_t index = 0; Parameter& parameter : plan_.parameters) {
    const Tuning& tuning = tunings[index++];
    parameter.lr_scale = tuning.lr;
    parameter.weight_decay = tuning.weight_decay;
    parameter.momentum = tuning.momentum;
    parameter.beta2 = tuning.beta2;
    parameter.eps = tuning.eps;
  }
  context_.replicas = replicas;
  const c10::DeviceGuard on_device(context_.device);
  bind_state();
  bind_masters();
  StepReport report = step_.run({.muon = 1, .adam = 1}, extras);
  if (report.non_finite.empty()) store_state();
  return report;
}

void TrainerSession::release() {
  rows_.release();
  state_ = {};
  tensors_ = {};
  spreads_.clear();
}

void TrainerSession::check(const TrainerTensors& tensors) const {
  const std::size_t count = plan_.parameters.size();
  const auto is_full = [&](const std::vector<at::Tensor>& list) { return list.size() == count; };
  require(is_full(tensors.weights) && is_full(tensors.gradients) && is_full(tensors.updates) &&
              std::ranges::all_of(tensors.state, [&](auto& kind) { return is_full(kind.second); }),
          "each list of tensors must have a place for each parameter");
  for (std::size_t index = 0; index < count; ++index) {
    const Parameter& parameter = plan_.parameters[index];
    if (parameter.route == Route::kFrozen) continue;
    const TrainerLayout& layout = plan_.settings.trainer_layouts[index];
    const std::int64_t elements = layout.boxes[context_.comm.rank()].elements();
    const auto fits = [](const at::Tensor& tensor, std::int64_t size, at::Device device) {
      return tensor.defined() && tensor.numel() == size && tensor.device() == device &&
             tensor.is_contiguous();
    };
    const std::string& name = parameter.spec.name;
    const at::Tensor& weight = tensors.weights[index];
    const at::Tensor& gradient = tensors.gradients[index];
    require(fits(weight, elements, context_.device) && weight.scalar_type() == layout.type, name,
            " has changed its size, type or device");
    require(!gradient.defined() || fits(gradient, elements, context_.device), "the gradient of ",
            name, " differs from it in size or device");
    require(fits(tensors.updates[index], 1, at::kCPU), "the step of ", name, " is no number");
    for (const StateKind& kind : held_kinds(plan_, index)) {
      const auto found = tensors.state.find(kind.name);
      const at::Tensor held = found == tensors.state.end() ? at::Tensor() : found->second[index];
      const bool is_sound = kind.per == Per::kMatrix
                                ? fits(held, std::ssize(parameter.matrix_rows), at::kCPU)
                                : fits(held, elements, context_.device);
      require(is_sound && held.scalar_type() == at::kFloat, "the ", kind.title, " of ", name,
              " must be FP32, of its size and on its device");
    }
  }
}

void TrainerSession::bind_state() {
  state_.pieces.resize(plan_.shards.pieces.size());
  state_.shared.resize(plan_.parameters.size());
  std::map<std::string_view, std::vector<at::Tensor>> boxes;
  for (std::size_t index = 0; SharedState& shared : state_.shared) {
    for (const StateKind& kind : held_kinds(plan_, index)) {
      const at::Tensor& held = tensors_.state.find(kind.name)->second[index];
      if (kind.per == Per::kMatrix) {
        const auto* numbers = held.const_data_ptr<float>();
        shared.per_matrix[std::string(kind.name)].assign(numbers, numbers + held.numel());
      } else {
        boxes.try_emplace(kind.name, plan_.parameters.size()).first->second[index] = held;
      }
    }
    if (plan_.parameters[index].route != Route::kFrozen)
      shared.updates = tensors_.updates[index].item<std::int64_t>();
    ++index;
  }

  const auto kinds = all_kinds(context_.settings);
  for (auto& [name, held] : boxes) {
    const auto& [kind, spread] =
        spreads_.emplace_back(kinds.at(name), rows_.collect_state(std::move(held)));
    for (std::size_t index = 0; index < spread.rows.size(); ++index) {
      if (!spread.rows[index].defined()) continue;
      const Piece& piece = plan_.shards.pieces[index];
      const at::Tensor rows = spread.rows[index].view({piece.rows, -1});
      state_.pieces[index][kind] = kind.per == Per::kElement
                                       ? rows
                                       : numbers_in(rows, kind, plan_.parameters[piece.tensor])
                                             .clone(at::MemoryFormat::Contiguous);
    }
  }
}

// An FP32 weight is its own master. A 16-bit one keeps its master only while that rounds to it, so
// whatever else writes to the weights is followed.
void TrainerSession::bind_masters() {
  for (int index = 0; index < std::ssize(plan_.shards.pieces); ++index) {
    if (plan_.shards.pieces[index].rank != context_.comm.rank()) continue;
    at::Tensor& master = state_.pieces[index][kMaster];
    const at::Tensor weight = rows_.rows(index).view({plan_.shards.pieces[index].rows, -1});
    if (weight.scalar_type() == at::kFloat) {
      master = weight;
      continue;
    }
    const at::Tensor rounded = master.to(weight.scalar_type());
    at::where_out(master, rounded.view(at::kShort).eq(weight.view(at::kShort)), master, weight);
  }
}

void TrainerSession::store_state() {
  for (const auto& [kind, spread] : spreads_) {
    for (std::size_t index = 0; kind.per != Per::kElement && index < spread.rows.size(); ++index) {
      if (!spread.rows[index].defined()) continue;
      const at::Tensor& held = state_.pieces[index][kind];
      const at::Tensor numbers = kind.per == Per::kNeuron ? held.view({-1, 1}) : held;
      const at::Tensor rows = spread.rows[index].view({numbers.size(0), -1});
      (kind.per == Per::kNeuron ? rows : rows.slice(1, 0, numbers.size(1))).copy_(numbers);
    }
    rows_.publish_state(spread);
  }
  for (std::size_t index = 0; const SharedState& shared : state_.shared) {
    for (const auto& [kind, numbers] : shared.per_matrix)
      std::ranges::copy(numbers, tensors_.state.at(kind)[index].data_ptr<float>());
    if (plan_.parameters[index].route != Route::kFrozen)
      tensors_.updates[index].fill_(shared.updates);
    ++index;
  }
}

}  // namespace muond
