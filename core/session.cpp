#include "core/session.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "core/kernels/exact_sum.h"

namespace muond {
namespace {

std::vector<at::Tensor> masters_of(const OptimizerState& state) {
  std::vector<at::Tensor> masters;
  masters.reserve(state.pieces.size());
  for (const PieceState& piece : state.pieces) masters.push_back(piece.master);
  return masters;
}

}  // namespace

PlanOptions plan_options(const OptimizerSettings& settings, NsHardware hardware, int world_size,
                         Layout layout) {
  PlanOptions options;
  options.world_size = world_size;
  options.layout = layout;
  options.cost = [settings, hardware](std::int64_t rows, std::int64_t cols) {
    return choose_ns_method(settings, hardware, rows, cols).flops(rows, cols);
  };
  // A GPU needs large batches to fill it. A CPU gains nothing from them, and they coarsen the
  // balance.
  if (hardware == NsHardware::kGpu) {
    options.batch_elements = std::int64_t{1} << 25;
    options.buffer_elements = std::int64_t{1} << 26;
  } else {
    options.buffer_elements = std::int64_t{1} << 23;
  }
  return options;
}

ShardPlan plan_optimizer(const std::vector<Parameter>& parameters, const PlanOptions& options) {
  std::vector<TensorRows> tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& p : parameters) {
    const bool trainable = p.route != Route::kFrozen;
    const int moments = p.route == Route::kMuon ? 1 : 2;
    tensors.push_back({p.rows, p.cols, p.matrix_rows, trainable ? 1 + moments : 1, trainable});
  }
  return plan_shards(std::move(tensors), options);
}

ShardedOptimizer::ShardedOptimizer(OptimizerSettings settings, NsHardware hardware,
                                   std::vector<Parameter> parameters, ShardPlan plan,
                                   Communicator& comm, std::span<const at::Tensor> weights,
                                   Residence residence)
    : settings_(std::move(settings)),
      parameters_(std::move(parameters)),
      plan_(std::move(plan)),
      gradient_squares_(parameters_.size()),
      state_(allocate_state(settings_, parameters_, plan_, comm.rank(),
                            residence.state_on_host ? at::TensorOptions().pinned_memory(true)
                                                    : at::device(weights.front().device()))),
      gradients_(plan_, comm, weights.front().device()),
      weights_(plan_, comm, weights, residence.sharded_weights, masters_of(state_)),
      context_{settings_,
               parameters_,
               plan_,
               comm,
               weights.front().device(),
               kernels_for(weights.front().device()),
               state_,
               gradients_,
               weights_},
      muon_(context_, hardware) {
  for (int index = 0; index < std::ssize(plan_.pieces); ++index) {
    if (plan_.pieces[index].rank == comm.rank()) own_pieces_.push_back(index);
  }
}

void ShardedOptimizer::publish_masters() {
  for (const int index : own_pieces_)
    weights_.rows(index).copy_(state_.pieces[index].master.view({-1}));
  weights_.publish(std::vector<bool>(parameters_.size(), true));
}

StepReport ShardedOptimizer::step(const Rates& rates, const StepExtras& extras) {
  StepReport report;
  const std::vector<bool> active = agree(report);
  if (!report.non_finite.empty()) {
    gradients_.reset();
    return report;
  }

  std::optional<StepProbe> probe;
  if (extras.measure) probe.emplace(context_);
  for (std::size_t index = 0; index < active.size(); ++index)
    state_.shared[index].updates += active[index] ? 1 : 0;
  update_adam(active, rates.adam, report.clip_factor);
  const at::Tensor own_collapsed =
      muon_.run(active, rates.muon, report.clip_factor, probe ? &*probe : nullptr);
  report.newton_schulz_ms = muon_.newton_schulz_ms();
  gradients_.reset();
  scale_rows(extras.row_factors, active);
  weights_.publish(active);

  const at::Tensor collapsed = context_.comm.sum(own_collapsed);
  for (const auto* flag = collapsed.const_data_ptr<std::int64_t>();
       const Matrix& matrix : plan_.matrices) {
    if (*flag++ != 0 && (report.collapsed.empty() || report.collapsed.back() != matrix.tensor)) {
      report.collapsed.push_back(matrix.tensor);
    }
  }
  if (probe) report.health = probe->finish(active, gradient_squares_, rates.muon, rates.adam);
  return report;
}

void ShardedOptimizer::scale_rows(const std::map<int, at::Tensor>& factors,
                                  const std::vector<bool>& active) {
  for (const int index : own_pieces_) {
    const Piece& piece = plan_.pieces[index];
    const auto found = factors.find(piece.tensor);
    if (found == factors.end() || !active[piece.tensor]) continue;
    const at::Tensor& master = state_.pieces[index].master;
    master.mul_(
        found->second.narrow(0, piece.first_row, piece.rows).to(master.device()).unsqueeze(1));
    weights_.rows(index).copy_(master.view({-1}));
  }
}

std::vector<bool> ShardedOptimizer::agree(StepReport& report) {
  // Per parameter: the squared norm, and then the number of ranks that saw a gradient.
  constexpr int kWidth = exact_sum::kWords + 1;
  std::vector<std::int64_t> start(parameters_.size() * kWidth);
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    start[index * kWidth + exact_sum::kWords] = gradients_.present()[index];
  }
  const at::Tensor table = at::tensor(start).to(context_.device);

  std::vector<RowDotOp> ops;
  for (const int index : own_pieces_) {
    const Piece& piece = plan_.pieces[index];
    if (!plan_.tensors[piece.tensor].trainable) continue;
    const Elements gradient = elements_of(gradients_.gradient(index));
    ops.push_back({piece.rows, parameters_[piece.tensor].cols, gradient, gradient.data,
                   table.data_ptr<std::int64_t>() + std::int64_t{piece.tensor} * kWidth, nullptr});
  }
  context_.kernels.run(ops);

  const at::Tensor totals = context_.comm.sum(table);
  std::vector<bool> active(parameters_.size());
  double squares = 0;
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    const auto* words = totals.const_data_ptr<std::int64_t>() + std::int64_t{index} * kWidth;
    active[index] = words[exact_sum::kWords] > 0;
    const double square = gradient_squares_[index] = exact_sum::value(words);
    if (std::isnan(square)) report.non_finite.push_back(index);
    squares += square;
  }
  report.grad_norm = std::sqrt(squares);
  if (settings_.max_grad_norm > 0 && report.non_finite.empty()) {
    report.clip_factor = std::min(1.0, settings_.max_grad_norm / (report.grad_norm + 1e-6));
  }
  return active;
}

void ShardedOptimizer::update_adam(const std::vector<bool>& active, double lr, double clip) {
  const AdamSettings& adam = settings_.adam;
  std::vector<AdamOp> ops;
  for (const int index : own_pieces_) {
    const int tensor = plan_.pieces[index].tensor;
    const Route route = parameters_[tensor].route;
    if (!active[tensor] || route == Route::kMuon) continue;
    const PieceState& own = state_.pieces[index];
    const auto updates = static_cast<double>(state_.shared[tensor].updates);
    ops.push_back({
        .count = own.master.numel(),
        .gradient = gradients_.gradient(index).const_data_ptr<float>(),
        .mean = own.momentum.data_ptr<float>(),
        .variance = own.variance.data_ptr<float>(),
        .master = own.master.data_ptr<float>(),
        .weight = elements_of(weights_.rows(index)),
        .clip = static_cast<float>(clip),
        .beta1 = static_cast<float>(adam.beta1),
        .beta2 = static_cast<float>(adam.beta2),
        .one_less_beta1 = static_cast<float>(1 - adam.beta1),
        .one_less_beta2 = static_cast<float>(1 - adam.beta2),
        .step_size = static_cast<float>(lr / (1 - std::pow(adam.beta1, updates))),
        .root_correction = static_cast<float>(std::sqrt(1 - std::pow(adam.beta2, updates))),
        .eps = static_cast<float>(adam.eps),
        .retained = static_cast<float>(route == Route::kAdamw ? 1 - lr * adam.weight_decay : 1),
        .cautious = settings_.cautious_weight_decay,
        .cautious_by_sign = settings_.dialect == Dialect::kBurn,
    });
  }
  context_.kernels.run(ops);
}

}  // namespace muond
