#include "core/session.h"

#include <ATen/core/functional.h>
#include <c10/core/DeviceGuard.h>

#include <numeric>

namespace muond {
namespace {

std::vector<at::Tensor> masters_of(OptimizerState& state) {
  std::vector<at::Tensor> masters;
  masters.reserve(state.pieces.size());
  for (PieceState& piece : state.pieces) masters.push_back(piece[kMaster]);
  return masters;
}

// Autograd must not take a write to these for a change to a weight.
std::vector<at::Tensor> lent_masters(const MemoryLayout& memory,
                                     std::span<const at::Tensor> weights) {
  if (!memory.has_masters_in_weights(weights.front().scalar_type())) return {};
  return c10::fmap(weights, [](const at::Tensor& weight) { return weight.variable_data(); });
}

}  // namespace

Session::Session(std::vector<Parameter> parameters, const SessionSettings& settings,
                 Communicator& comm, std::span<const at::Tensor> weights, Communicator* host)
    : plan_(std::move(parameters), settings, comm.world_size()),
      device_(weights.front().device()),
      state_(allocate_state(settings.optimizer, plan_.parameters, plan_.shards, comm.rank(),
                            settings.memory.state_on_host ? at::TensorOptions().pinned_memory(true)
                                                          : at::device(device_),
                            lent_masters(settings.memory, weights))),
      rows_(plan_.teams, plan_.reduction, comm, weights, settings.memory.weights,
            masters_of(state_)),
      context_{plan_.settings.optimizer,
               plan_.parameters,
               plan_.shards,
               comm,
               host != nullptr ? *host : comm,
               device_,
               kernels_for(device_),
               state_,
               rows_,
               rows_,
               /*replicas=*/nullptr,
               [this] { iterations_.mark(); }},
      step_(context_, plan_.step_options()) {
  for (int index = 0; index < std::ssize(plan_.shards.pieces); ++index) {
    const Piece& piece = plan_.shards.pieces[index];
    if (piece.rank != comm.rank()) continue;
    own_pieces_.push_back(index);
    if (plan_.shards.tensors[piece.tensor].trainable) continue;
    state_.pieces[index][kMaster] = rows_.rows(index).view({piece.rows, -1}).variable_data();
  }
}

void Session::set_masters(const Values& values) {
  for (const StateRows& rows : state_.rows(plan_.shards)) {
    if (rows.kind != kMaster.name) continue;
    assign_rows(rows,
                values(rows.parameter, rows.first_row * rows.values.size(1), rows.values.numel()));
  }
  if (const auto& average = step_.average()) average->start_at_masters();
}

void Session::start(const Values& values) {
  set_masters(values);
  publish_masters();
}

void Session::start_from(std::span<const at::Tensor> weights) {
  set_masters([&](int parameter, std::int64_t first, std::int64_t count) {
    return weights[parameter].view(-1).narrow(0, first, count);
  });
}

void Session::load(const std::vector<SavedParameter>& saved, const RowIndex& rows,
                   const std::optional<OptimizerSettings>& before) {
  load_state(context_, saved, rows, before);
  publish_masters();
}

void Session::load(const std::function<const TensorMap&()>& read) {
  const std::vector<SavedParameter> saved = load_state(context_, read);
  for (Parameter& parameter : plan_.parameters) {
    parameter.scales_as_transposed =
        std::ranges::find(saved, parameter.spec.name, &SavedParameter::name)->scales_as_transposed;
  }
  publish_masters();
}

SavedState Session::save() const { return copy_state(context_, state_.rows(plan_.shards), {}); }

std::int64_t Session::state_bytes() {
  std::int64_t bytes = 0;
  for (const StateRows& rows : state_.rows(plan_.shards))
    bytes += static_cast<std::int64_t>(rows.values.nbytes());
  for (const int index : own_pieces_) {
    const at::Tensor& master = state_.pieces[index][kMaster];
    if (!state_.pieces[index][kMomentum].defined() && master.is_alias_of(rows_.rows(index)))
      bytes -= static_cast<std::int64_t>(master.nbytes());
  }
  return bytes;
}

void Session::publish_masters() {
  const c10::DeviceGuard on_device(device_);
  for (const int index : own_pieces_)
    rows_.rows(index).copy_(state_.pieces[index][kMaster].view({-1}));
  rows_.publish(std::vector<bool>(parameters().size(), true));
}

void Session::add_round(std::span<const at::Tensor> gradients) {
  const c10::DeviceGuard on_device(device_);
  std::vector<int> all(parameters().size());
  std::iota(all.begin(), all.end(), 0);
  rows_.add_round(gradients, all, /*gives_up=*/false);
}

void Session::give_round(std::span<const at::Tensor> gradients, std::span<const int> chosen) {
  const c10::DeviceGuard on_device(device_);
  rows_.add_round(gradients, chosen, /*gives_up=*/true);
}

void Session::give_expert_lane(std::span<const at::Tensor> gradients, std::span<const int> chosen,
                               int place) {
  const c10::DeviceGuard on_device(device_);
  rows_.add_expert_lane(gradients, chosen, place);
}

void Session::finish_rounds() {
  const c10::DeviceGuard on_device(device_);
  rows_.finish_rounds();
}

void Session::hold_weights(std::span<const int> now, std::span<const int> next) {
  const c10::DeviceGuard on_device(device_);
  rows_.hold(now, next);
}

StepReport Session::step(const Rates& rates, const StepExtras& extras) {
  finish_rounds();
  iterations_.reset();
  StepReport report = step_.run(rates, extras);
  report.newton_schulz_ms = iterations_.milliseconds();
  return report;
}

void Session::swap_average() {
  if (const auto& average = step_.average()) average->swap_with_masters();
  publish_masters();
}

}  // namespace muond
