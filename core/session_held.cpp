// The part of Session that works on another trainer's weights.
#include <ATen/ops/where.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include "core/base/require.h"
#include "core/optim/checks.h"
#include "core/session.h"

namespace muond {

Session::Session(const std::vector<ParameterSpec>& specs, const SessionSettings& settings,
                 Communicator& comm, at::Device device)
    : Session(SessionPlan(specs, settings, comm.world_size()), comm, comm, {}, device) {
  release_held_weights();
  std::vector<bool> keeps_master;
  keeps_master.reserve(specs.size());
  for (const TrainerLayout& own : settings.holdings) keeps_master.push_back(own.type != at::kFloat);
  gatherer_.emplace(context_, keeps_master);
}

StepReport Session::step_held(std::span<const at::Tensor> weights,
                              std::span<const at::Tensor> gradients, const Rates& rates,
                              const StepExtras& extras) {
  check_held(weights, gradients);
  const c10::DeviceGuard on_device(device_);
  StepReport report;
  {
    const auto release = c10::make_scope_exit([&] { release_held_weights(); });
    holdings_->collect(weights, gradients);
    follow_held_weights();
    report = step(rates, extras);
  }
  borrow_cut_rows();
  return report;
}

void Session::check_held(std::span<const at::Tensor> weights,
                         std::span<const at::Tensor> gradients) const {
  require(weights.size() == parameters().size() && gradients.size() == weights.size(),
          "there must be a weight and a gradient's place for each parameter");
  for (std::size_t index = 0; index < weights.size(); ++index) {
    if (parameters()[index].route == Route::kFrozen) continue;
    const TrainerLayout& holding = plan_.settings.holdings[index];
    const std::int64_t elements = holding.box(context_.comm.rank()).elements();
    const auto fits = [&](const at::Tensor& own) {
      return own.numel() == elements && own.device() == device_ && own.is_contiguous();
    };
    const std::string& name = parameters()[index].spec.name;
    require(weights[index].defined() && fits(weights[index]) &&
                weights[index].scalar_type() == holding.type,
            name, " has changed its size, type or device");
    require(!gradients[index].defined() || fits(gradients[index]), "the gradient of ", name,
            " differs from it in size or device");
  }
}

// An FP32 weight is its own master. A 16-bit one keeps its master only while that rounds to it, so
// whatever else writes to the weights is followed, and the masters need no start.
void Session::follow_held_weights() {
  for (const int index : own_pieces_) {
    at::Tensor& master = state_.pieces[index].master;
    const at::Tensor weight = holdings_->rows(index).view({plan_.shards.pieces[index].rows, -1});
    if (weight.scalar_type() == at::kFloat) {
      master = weight;
      continue;
    }
    const at::Tensor rounded = master.to(weight.scalar_type());
    at::where_out(master, rounded.view(at::kShort).eq(weight.view(at::kShort)), master, weight);
  }
}

void Session::release_held_weights() {
  holdings_->release();
  for (const int index : own_pieces_) {
    if (plan_.settings.holdings[plan_.shards.pieces[index].tensor].type == at::kFloat)
      state_.pieces[index].master.reset();
  }
}

// FSDP1 saves state in the layout of its flat ranges, and `save` may not communicate.
void Session::borrow_cut_rows() {
  if (plan_.shards.world_size == 1) return;
  const std::vector<TrainerLayout>& holdings = plan_.settings.holdings;
  std::vector<bool> is_partition;
  is_partition.reserve(holdings.size());
  for (const TrainerLayout& holding : holdings) is_partition.push_back(holding.is_partition());
  const auto holds_a_part = [&](int rank, const Piece& piece) {
    if (piece.rows > 1 || !is_partition[piece.tensor]) return false;
    const std::int64_t cols = plan_.shards.tensors[piece.tensor].cols;
    const Box row{{piece.first_row * cols}, {cols}};
    return row.overlap(holdings[piece.tensor].boxes[rank]).elements() > 0;
  };
  const c10::DeviceGuard on_device(device_);
  borrowed_ = gatherer_->gather(holds_a_part, device_);
}

SavedState Session::gather(std::optional<int> to) const {
  require(to.value_or(0) >= 0 && to.value_or(0) < plan_.shards.world_size, "there is no rank ",
          to.value_or(0), " among ", plan_.shards.world_size);
  const c10::DeviceGuard on_device(device_);
  const auto wants = [&](int rank, const Piece& /*piece*/) { return rank == to.value_or(rank); };
  std::vector<StateRows> others = gatherer_->gather(wants, at::kCPU);
  if (!wants(context_.comm.rank(), {})) return {};
  SavedState all = save(at::kCPU);
  all.rows.resize(all.rows.size() - borrowed_.size());
  all.rows.insert(all.rows.end(), others.begin(), others.end());
  return all;
}

}  // namespace muond
