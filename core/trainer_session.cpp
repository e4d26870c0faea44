#include "core/trainer_session.h"

#include <ATen/core/functional.h>
#include <ATen/ops/where.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include "core/base/require.h"

namespace muond {

TrainerSession::TrainerSession(std::vector<Parameter> parameters, const SessionSettings& settings,
                               Communicator& comm, at::Device device)
    : plan_(std::move(parameters), settings, comm.world_size()),
      state_(allocate_state(settings.optimizer, plan_.parameters, plan_.shards, comm.rank(),
                            at::device(device))),
      rows_(plan_.shards, plan_.settings.trainer_layouts, comm, device),
      context_{plan_.settings.optimizer, plan_.parameters, plan_.shards, comm, comm, device,
               kernels_for(device),      state_,           rows_,        rows_},
      step_(context_, plan_.step_options()),
      gatherer_(context_, c10::fmap(settings.trainer_layouts, [](const TrainerLayout& layout) {
                  return layout.type != at::kFloat;
                })) {
  release();
}

StepReport TrainerSession::step(std::span<const at::Tensor> weights,
                                std::span<const at::Tensor> gradients,
                                const OptimizerSettings& settings, const Rates& rates,
                                const StepExtras& extras) {
  check_tensors(weights, gradients);
  plan_.settings.optimizer = settings;
  const c10::DeviceGuard on_device(context_.device);
  StepReport report;
  {
    const auto at_the_end = c10::make_scope_exit([&] { release(); });
    rows_.collect(weights, gradients);
    bind_masters();
    report = step_.run(rates, extras);
  }
  borrow_cut_rows();
  return report;
}

void TrainerSession::check_tensors(std::span<const at::Tensor> weights,
                                   std::span<const at::Tensor> gradients) const {
  require(weights.size() == plan_.parameters.size() && gradients.size() == weights.size(),
          "there must be a weight and a gradient's place for each parameter");
  for (std::size_t index = 0; index < weights.size(); ++index) {
    if (plan_.parameters[index].route == Route::kFrozen) continue;
    const TrainerLayout& layout = plan_.settings.trainer_layouts[index];
    const std::int64_t elements = layout.box(context_.comm.rank()).elements();
    const auto fits = [&](const at::Tensor& tensor) {
      return tensor.numel() == elements && tensor.device() == context_.device &&
             tensor.is_contiguous();
    };
    const std::string& name = plan_.parameters[index].spec.name;
    require(weights[index].defined() && fits(weights[index]) &&
                weights[index].scalar_type() == layout.type,
            name, " has changed its size, type or device");
    require(!gradients[index].defined() || fits(gradients[index]), "the gradient of ", name,
            " differs from it in size or device");
  }
}

// An FP32 weight is its own master. A 16-bit one keeps its master only while that rounds to it, so
// whatever else writes to the weights is followed, and the masters need no start.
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

void TrainerSession::release() {
  rows_.release();
  for (int index = 0; index < std::ssize(plan_.shards.pieces); ++index) {
    if (plan_.settings.trainer_layouts[plan_.shards.pieces[index].tensor].type == at::kFloat)
      state_.pieces[index][kMaster].reset();
  }
}

// FSDP1 saves state in the layout of its flat ranges, and `save` may not communicate.
void TrainerSession::borrow_cut_rows() {
  if (plan_.shards.world_size == 1) return;
  const std::vector<TrainerLayout>& layouts = plan_.settings.trainer_layouts;
  std::vector<bool> is_partition;
  is_partition.reserve(layouts.size());
  for (const TrainerLayout& layout : layouts) is_partition.push_back(layout.is_partition());
  const auto holds_a_part = [&](int rank, const Piece& piece) {
    if (piece.rows > 1 || !is_partition[piece.tensor]) return false;
    const std::int64_t cols = plan_.shards.tensors[piece.tensor].cols;
    const Box row{{piece.first_row * cols}, {cols}};
    return row.overlap(layouts[piece.tensor].boxes[rank]).elements() > 0;
  };
  const c10::DeviceGuard on_device(context_.device);
  borrowed_ = gatherer_.gather(holds_a_part, context_.device);
}

void TrainerSession::load(const std::function<const TensorMap&()>& read) {
  load_state(context_, read);
  borrow_cut_rows();
}

SavedState TrainerSession::save(std::optional<at::Device> device) const {
  std::vector<StateRows> rows = state_.rows(plan_.shards);
  rows.insert(rows.end(), borrowed_.begin(), borrowed_.end());
  return copy_state(context_, std::move(rows), device);
}

std::int64_t TrainerSession::state_bytes() const {
  std::int64_t bytes = 0;
  for (const StateRows& rows : state_.rows(plan_.shards))
    bytes += static_cast<std::int64_t>(rows.values.nbytes());
  return bytes;
}

SavedState TrainerSession::gather(std::optional<int> to) const {
  require(to.value_or(0) >= 0 && to.value_or(0) < plan_.shards.world_size, "there is no rank ",
          to.value_or(0), " among ", plan_.shards.world_size);
  const c10::DeviceGuard on_device(context_.device);
  const auto wants = [&](int rank, const Piece& /*piece*/) { return rank == to.value_or(rank); };
  std::vector<StateRows> others = gatherer_.gather(wants, at::kCPU);
  if (!wants(context_.comm.rank(), {})) return {};
  SavedState all = save(at::kCPU);
  all.rows.resize(all.rows.size() - borrowed_.size());
  all.rows.insert(all.rows.end(), others.begin(), others.end());
  return all;
}

}  // namespace muond
