#include "core/session.h"

#include <ATen/ops/constant_pad_nd.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <numeric>
#include <set>

#include "core/base/require.h"
#include "core/kernels/staging.h"
#include "core/optim/checks.h"
#include "core/optim/gradient_norm.h"

namespace muond {
namespace {

at::Device device_of(const std::vector<Parameter>& all, std::span<const at::Tensor> weights) {
  require(all.size() == weights.size(), "there are ", all.size(), " specs for ", weights.size(),
          " weights");
  const at::Tensor& first = weights.front();
  for (std::size_t i = 0; const at::Tensor& weight : weights) {
    const ParameterSpec& spec = all[i++].spec;
    require(weight.defined() && weight.sizes() == spec.shape && weight.is_contiguous(), spec.name,
            " must be contiguous, with the shape ", shape_text(spec.shape));
    require(weight.device() == first.device() && weight.dtype() == first.dtype() &&
                (weight.dtype() == at::kFloat || weight.dtype() == at::kBFloat16),
            spec.name, " must be FP32 or BF16, with the type and device of ", all[0].spec.name);
  }
  require(first.is_cpu() || first.is_cuda(),
          "the weights must be on the CPU or a CUDA device, not on ", first.device());
  return first.device();
}

std::vector<at::Tensor> masters_of(const OptimizerState& state) {
  std::vector<at::Tensor> masters;
  masters.reserve(state.pieces.size());
  for (const PieceState& piece : state.pieces) masters.push_back(piece.master);
  return masters;
}

void assign(const StateRows& own, const at::Tensor& values) {
  const at::ScalarType type = own.values.scalar_type();
  // Checkpoints and exports hold a frozen weight as it came, so one that BF16 rounds needs a
  // master.
  if (type != at::kFloat && !values.to(type).to(values.scalar_type()).equal(values))
    own.values.set_data(own.values.to(at::kFloat));
  own.values.view({-1}).copy_(values);
}

}  // namespace

Session::Session(const std::vector<ParameterSpec>& specs, const SessionSettings& settings,
                 Communicator& comm, std::span<const at::Tensor> weights, Communicator* host)
    : Session(SessionPlan(specs, settings, comm.world_size()), comm, host != nullptr ? *host : comm,
              weights, std::nullopt) {}

Session::Session(SessionPlan plan, Communicator& comm, Communicator& host,
                 std::span<const at::Tensor> weights, std::optional<at::Device> device)
    : plan_(std::move(plan)),
      device_(device ? *device : device_of(plan_.parameters, weights)),
      state_(allocate_state(plan_.settings.optimizer, plan_.parameters, plan_.shards, comm.rank(),
                            plan_.settings.memory.state_on_host
                                ? at::TensorOptions().pinned_memory(true)
                                : at::device(device_))),
      reducer_(
          device ? nullptr
                 : std::make_unique<GradientReducer>(plan_.shards, plan_.reduction, comm, device_)),
      publisher_(device ? nullptr
                        : std::make_unique<WeightPublisher>(plan_.shards, comm, weights,
                                                            plan_.settings.memory.weights,
                                                            masters_of(state_))),
      holdings_(device ? std::make_unique<TrainerRows>(plan_.shards, plan_.settings.holdings, comm,
                                                       device_)
                       : nullptr),
      gradients_(device ? static_cast<GradientRows&>(*holdings_) : *reducer_),
      weights_(device ? static_cast<WeightRows&>(*holdings_) : *publisher_),
      context_{plan_.settings.optimizer, plan_.parameters, plan_.shards, comm,    host, device_,
               kernels_for(device_),     state_,           gradients_,   weights_},
      muon_(context_, plan_.settings.hardware, plan_.overlaps_update(),
            plan_.settings.mirrors_symmetric_results) {
  for (int index = 0; index < std::ssize(plan_.shards.pieces); ++index) {
    const Piece& piece = plan_.shards.pieces[index];
    if (piece.matrix < 0) adam_pieces_.push_back(index);
    if (piece.rank != comm.rank()) continue;
    own_pieces_.push_back(index);
    if (plan_.shards.tensors[piece.tensor].trainable) continue;
    state_.pieces[index].master = weights_.rows(index).view({piece.rows, -1}).variable_data();
  }
}

void Session::set_masters(const Values& values) {
  for (const StateRows& own : state_.rows(plan_.shards)) {
    if (own.kind != kMasterKind) continue;
    assign(own, values(own.parameter, own.first_row * own.values.size(1), own.values.numel()));
  }
  for (const PieceState& own : state_.pieces) {
    if (own.average.defined()) own.average.copy_(own.master);
  }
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
  std::vector<Inherited> inherited;
  agree(context_.comm, [&] {
    inherited = before ? inherit_compatible(saved, *before, parameters(), context_.settings)
                       : inherit_all(saved, parameters());
    check_fit(inherited, rows, before.has_value());
    return "";
  });
  for (const StateRows& own : state_.rows(plan_.shards)) {
    const std::string& name = parameters()[own.parameter].spec.name;
    const std::optional<std::string_view> kind = inherited[own.parameter].source(own.kind, rows);
    if (!kind) continue;
    assign(own, rows.read(*kind, name, own.first_row * own.values.size(1), own.values.numel()));
  }
  for (std::size_t index = 0; const Inherited& own : inherited) {
    SharedState& shared = state_.shared[index++];
    if (own.moments) shared.updates = own.saved->shared.updates;
    if (own.magma) shared.magma_scores = own.saved->shared.magma_scores;
  }
  holdings_ ? borrow_cut_rows() : publish_masters();
}

void Session::load(const std::function<const TensorMap&()>& read) {
  RowIndex rows;
  std::vector<SavedParameter> saved;
  const std::vector<std::string> updates = agree(context_.comm, [&] {
    saved = from_tensor_map(read(), parameters(), context_.settings.dialect, rows);
    return std::to_string(total_updates(saved));
  });
  require(std::ranges::count(updates, updates.front()) == std::ssize(updates),
          "the state's shares are of different steps");
  load(saved, rows);
}

void Session::check_fit(const std::vector<Inherited>& inherited, const RowIndex& rows,
                        bool is_fork) const {
  std::map<int, std::set<std::string_view>> kinds;
  for (const StateRows& own : state_.rows(plan_.shards)) {
    kinds[own.parameter].insert(own.kind);
    if (inherited[own.parameter].source(own.kind, rows) != own.kind) continue;
    const Parameter& parameter = parameters()[own.parameter];
    const std::int64_t cols = own.values.size(1);
    const auto [saved_rows, saved_cols] = rows.extent(own.kind, parameter.spec.name);
    // A fork may see the same elements as other rows.
    require(is_fork || saved_rows == 0 || (saved_cols == cols && saved_rows <= parameter.rows),
            "the saved ", own.kind, " of ", parameter.spec.name, " has another shape");
    require(rows.covers(own.kind, parameter.spec.name, own.first_row * cols, own.values.numel()),
            "the state lacks rows ", own.first_row, " to ", own.first_row + own.values.size(0),
            " of the ", own.kind, " of ", parameter.spec.name,
            "; it must come from the same settings, and on another rank count be the merged states "
            "of all ranks");
  }
  if (is_fork) return;
  for (const auto& [index, own] : kinds) {
    const std::string& name = parameters()[index].spec.name;
    for (const std::string_view kind : {kMomentumKind, kVarianceKind, kNeuronVarianceKind}) {
      require(own.contains(kind) || rows.extent(kind, name).first == 0, "the state has a ", kind,
              " for ", name, ", which these settings do not use");
    }
    require(inherited[index].saved->shared.magma_scores.size() ==
                state_.shared[index].magma_scores.size(),
            "the state and these settings differ in Magma for ", name);
  }
}

SavedState Session::save(std::optional<at::Device> device) const {
  std::vector<StateRows> rows = state_.rows(plan_.shards);
  rows.insert(rows.end(), borrowed_.begin(), borrowed_.end());
  for (StateRows& own : rows) {
    const bool may_change = !device || parameters()[own.parameter].route != Route::kFrozen;
    own.values = own.values.to(device.value_or(own.values.device()), at::kFloat,
                               /*non_blocking=*/false, /*copy=*/may_change);
  }
  return with_shared_state(std::move(rows));
}

SavedState Session::snapshot() const {
  if (device_.is_cpu()) return save(device_);
  const c10::DeviceGuard on_device(device_);
  std::vector<StateRows> rows = state_.rows(plan_.shards);
  // PyTorch keeps pinned memory for good, and a frozen base may be far larger than what trains.
  std::vector<StateRows*> trained;
  std::vector<at::Tensor> values;
  for (StateRows& part : rows) {
    if (parameters()[part.parameter].route == Route::kFrozen) {
      part.values = part.values.cpu().to(at::kFloat);
    } else {
      values.push_back(trained.emplace_back(&part)->values);
    }
  }
  for (std::size_t index = 0; at::Tensor& copy : fetch_copies(device_, values))
    trained[index++]->values = std::move(copy);
  return with_shared_state(std::move(rows));
}

SavedState Session::with_shared_state(std::vector<StateRows> rows) const {
  SavedState saved{{}, std::move(rows)};
  for (std::size_t index = 0; const Parameter& parameter : parameters())
    saved.parameters.push_back(saved_as(parameter, state_.shared[index++]));
  return saved;
}

void Session::tune(const Tuning& tuning) {
  OptimizerSettings tuned = plan_.settings.optimizer;
  tuned.muon.momentum = tuning.muon_momentum;
  tuned.muon.weight_decay = tuning.muon_weight_decay;
  tuned.adam.beta1 = tuning.adam_beta1;
  tuned.adam.weight_decay = tuning.adam_weight_decay;
  check_settings(tuned, plan_.settings.routing);
  plan_.settings.optimizer = tuned;
}

std::int64_t Session::own_state_bytes() const {
  std::int64_t bytes = 0;
  for (const StateRows& own : state_.rows(plan_.shards))
    bytes += static_cast<std::int64_t>(own.values.nbytes());
  for (const int index : own_pieces_) {
    const at::Tensor& master = state_.pieces[index].master;
    if (!state_.pieces[index].momentum.defined() && master.is_alias_of(weights_.rows(index)))
      bytes -= static_cast<std::int64_t>(master.nbytes());
  }
  return bytes;
}

void Session::publish_masters() {
  const c10::DeviceGuard on_device(device_);
  for (const int index : own_pieces_)
    weights_.rows(index).copy_(state_.pieces[index].master.view({-1}));
  weights_.publish(std::vector<bool>(parameters().size(), true));
}

void Session::add_round(std::span<const at::Tensor> gradients) {
  const c10::DeviceGuard on_device(device_);
  std::vector<int> all(parameters().size());
  std::iota(all.begin(), all.end(), 0);
  reducer_->add_round(gradients, all, /*gives_up=*/false);
}

void Session::give_round(std::span<const at::Tensor> gradients, std::span<const int> chosen) {
  const c10::DeviceGuard on_device(device_);
  reducer_->add_round(gradients, chosen, /*gives_up=*/true);
}

void Session::finish_rounds() {
  const c10::DeviceGuard on_device(device_);
  if (reducer_) reducer_->finish();
}

void Session::hold_weights(std::span<const int> now, std::span<const int> next) {
  const c10::DeviceGuard on_device(device_);
  publisher_->hold(now, next);
}

StepReport Session::step(const Rates& rates, const StepExtras& extras) {
  check_rate("the Muon rate", rates.muon);
  check_rate("the AdamW rate", rates.adam);
  const c10::DeviceGuard on_device(device_);
  finish_rounds();
  const std::vector<bool> active = find_active();
  // The host learns only at the end whether the gradient is finite. If it is not, the ops that
  // would change the state do nothing.
  const GradientNorm norm(context_, extras.gradient_divisor);
  const GradientScale* scale = norm.on_device();
  std::optional<StepProbe> probe;
  if (extras.measure) probe.emplace(context_, scale);

  count_updates(active, 1);
  update_adam(active, rates.adam, scale);
  const auto applied = [&](std::span<const int> pieces) { publish_early(pieces, active, extras); };
  applied(adam_pieces_);
  const at::Tensor flags = muon_.run(active, rates.muon, scale, probe ? &*probe : nullptr, applied);
  gradients_.reset();
  scale_rows(extras.row_factors, active, scale);
  weights_.publish(active);
  if (plan_.settings.average_decay) update_average(*plan_.settings.average_decay, scale);
  if (probe) probe->see_masters();
  if (extras.while_device_works) extras.while_device_works();

  std::vector<int> collapsed = wait_for_collapsed(flags);
  StepReport report{.grad_norm = norm.scale().norm,
                    .clip_factor = norm.scale().clip_factor,
                    .newton_schulz_ms = muon_.finish()};
  if (!norm.scale().is_finite) {
    count_updates(active, -1);
    for (int index = 0; index < std::ssize(active); ++index) {
      if (std::isnan(norm.squares()[index])) report.non_finite.push_back(index);
    }
    return report;
  }
  report.collapsed = std::move(collapsed);
  if (probe) report.health = probe->finish(active, norm.squares(), rates.muon, rates.adam);
  return report;
}

std::vector<bool> Session::find_active() const {
  const std::vector<std::int64_t> ranks = sum(context_.host, gradients_.present());
  return {ranks.begin(), ranks.end()};
}

void Session::count_updates(const std::vector<bool>& active, int more) {
  for (std::size_t index = 0; index < active.size(); ++index)
    state_.shared[index].updates += active[index] ? more : 0;
}

std::vector<int> Session::wait_for_collapsed(const at::Tensor& flags) const {
  // A model may have no matrix, and the sum of an empty tensor waits for nothing.
  const at::Tensor totals = context_.comm.sum(at::constant_pad_nd(flags, {0, 1}));
  std::vector<int> collapsed;
  for (const auto* total = totals.const_data_ptr<std::int64_t>();
       const Matrix& matrix : plan_.shards.matrices) {
    if (*total++ != 0 && (collapsed.empty() || collapsed.back() != matrix.tensor))
      collapsed.push_back(matrix.tensor);
  }
  return collapsed;
}

void Session::update_average(double decay, const GradientScale* scale) {
  std::vector<BlendOp> ops;
  for (const PieceState& piece : state_.pieces) {
    if (!piece.average.defined()) continue;
    ops.push_back({piece.average.numel(), piece.average.data_ptr<float>(),
                   piece.master.const_data_ptr<float>(), static_cast<float>(decay),
                   static_cast<float>(1 - decay), scale});
  }
  context_.kernels.run(ops);
}

void Session::swap_average() {
  for (const PieceState& own : state_.pieces) {
    if (!own.average.defined()) continue;
    const at::Tensor master = own.master.clone();
    own.master.copy_(own.average);
    own.average.copy_(master);
  }
  publish_masters();
}

void Session::publish_early(std::span<const int> pieces, const std::vector<bool>& active,
                            const StepExtras& extras) {
  if (!plan_.overlaps_update()) return;
  std::vector<int> done(pieces.begin(), pieces.end());
  std::erase_if(done, [&](int piece) {
    const int tensor = plan_.shards.pieces[piece].tensor;
    return !active[tensor] || extras.row_factors.contains(tensor);
  });
  weights_.publish_early(done);
}

void Session::scale_rows(const std::map<int, at::Tensor>& factors, const std::vector<bool>& active,
                         const GradientScale* scale) {
  std::vector<RowFactorOp> ops;
  for (const int index : own_pieces_) {
    const Piece& piece = plan_.shards.pieces[index];
    const auto found = factors.find(piece.tensor);
    if (found == factors.end() || !active[piece.tensor]) continue;
    const at::Tensor& master = state_.pieces[index].master;
    ops.push_back({master.numel(), master.size(1), master.data_ptr<float>(),
                   elements_of(weights_.rows(index)),
                   found->second.const_data_ptr<float>() + piece.first_row, scale});
  }
  context_.kernels.run(ops);
}

void Session::update_adam(const std::vector<bool>& active, double group_lr,
                          const GradientScale* scale) {
  const AdamSettings& adam = plan_.settings.optimizer.adam;
  std::vector<AdamOp> ops;
  for (const int index : own_pieces_) {
    const int tensor = plan_.shards.pieces[index].tensor;
    const Parameter& parameter = plan_.parameters[tensor];
    if (!active[tensor] || parameter.route == Route::kMuon) continue;
    const double lr = group_lr * parameter.lr_scale;
    const double decay =
        parameter.weight_decay.value_or(parameter.route == Route::kAdamw ? adam.weight_decay : 0);
    const PieceState& own = state_.pieces[index];
    const auto updates = static_cast<double>(state_.shared[tensor].updates);
    ops.push_back({
        .count = own.master.numel(),
        .gradient = gradients_.gradient(index).const_data_ptr<float>(),
        .mean = own.momentum.data_ptr<float>(),
        .variance = own.variance.data_ptr<float>(),
        .master = own.master.data_ptr<float>(),
        .weight = elements_of(weights_.rows(index)),
        .scale = scale,
        .beta1 = static_cast<float>(adam.beta1),
        .beta2 = static_cast<float>(adam.beta2),
        .one_less_beta1 = static_cast<float>(1 - adam.beta1),
        .one_less_beta2 = static_cast<float>(1 - adam.beta2),
        .step_size = static_cast<float>(lr / (1 - std::pow(adam.beta1, updates))),
        .root_correction = static_cast<float>(std::sqrt(1 - std::pow(adam.beta2, updates))),
        .eps = static_cast<float>(adam.eps),
        .retained = static_cast<float>(1 - lr * decay),
        .cautious = plan_.settings.optimizer.cautious_weight_decay,
        .cautious_by_sign = plan_.settings.optimizer.dialect == Dialect::kBurn,
    });
  }
  context_.kernels.run(ops);
}

}  // namespace muond
