#include "core/optim/muon_update.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "core/optim/conventions.h"
#include "core/optim/newton_schulz.h"
#include "core/sharding/arena.h"

namespace muond {
namespace {

// The waves that are under way at once, if they overlap.
constexpr std::int64_t kOverlappingWaves = 3;

// Where a wave's rows lie in the buffers that the waves take in turn.
struct BufferLayout {
  [[nodiscard]] Arena& arena_of(std::size_t wave) { return arenas[wave % arenas.size()]; }

  std::vector<Arena> arenas;
  std::vector<std::vector<int>> wave_batches;
  std::vector<std::vector<int>> batch_pieces;
  std::vector<NsMethod> methods;  // By batch.
  std::vector<std::int64_t> batch_offsets;
  std::vector<std::int64_t> piece_offsets;  // Of own pieces that are orthogonalized elsewhere.
};

std::int64_t batch_elements(const Batch& batch) {
  return std::ssize(batch.matrices) * batch.shape.rows * batch.shape.cols;
}

// What a wave's scratch grows with.
std::int64_t whole_elements(const ShardPlan& plan, const Batch& batch) {
  const Matrix& first = plan.matrices[batch.matrices.front()];
  return std::ssize(batch.matrices) * first.rows * first.cols;
}

NsMethod method_of(const OptimizerSettings& settings, NsHardware hardware, const Batch& batch) {
  return choose_ns_method(settings, hardware, batch.shape.rows, batch.shape.cols);
}

std::int64_t wave_elements(const ShardPlan& plan, bool overlaps) {
  if (!overlaps) return plan.buffer_elements;
  // The transfers of the last wave have nothing to hide behind, so it should be a small part.
  constexpr std::int64_t kFewestWaves = 8;
  std::int64_t all = 0;
  for (const Batch& batch : plan.batches) all += whole_elements(plan, batch);
  return std::min(plan.buffer_elements / kOverlappingWaves, all / plan.world_size / kFewestWaves);
}

BufferLayout lay_out_buffer(const StepContext& context, NsHardware hardware, bool overlaps) {
  const ShardPlan& plan = context.plan;
  BufferLayout layout{std::vector<Arena>(overlaps ? kOverlappingWaves : 1)};
  WaveDealer dealer(plan.world_size * plan.replicas, wave_elements(plan, overlaps));
  for (int index = 0; const Batch& batch : plan.batches) {
    const std::size_t wave =
        dealer.deal(batch.replica * plan.world_size + batch.rank, whole_elements(plan, batch));
    if (wave == layout.wave_batches.size()) layout.wave_batches.emplace_back();
    layout.wave_batches[wave].push_back(index++);
    layout.methods.push_back(method_of(context.settings, hardware, batch));
  }
  layout.batch_pieces.resize(plan.batches.size());
  for (int index = 0; const Piece& piece : plan.pieces) {
    if (piece.matrix >= 0) layout.batch_pieces[plan.matrices[piece.matrix].batch].push_back(index);
    ++index;
  }

  layout.batch_offsets.resize(plan.batches.size());
  layout.piece_offsets.resize(plan.pieces.size());
  for (std::size_t wave = 0; const std::vector<int>& batches : layout.wave_batches) {
    Arena& arena = layout.arena_of(wave++);
    arena.rewind();
    for (const int index : batches) {
      const at::ScalarType type = layout.methods[index].input;
      if (plan.batches[index].rank == context.comm.rank()) {
        layout.batch_offsets[index] = arena.reserve(batch_elements(plan.batches[index]), type);
        continue;
      }
      for (const int piece : layout.batch_pieces[index]) {
        if (plan.pieces[piece].rank != context.comm.rank()) continue;
        layout.piece_offsets[piece] =
            arena.reserve(plan.orthogonalized_elements(plan.pieces[piece]), type);
      }
    }
  }
  for (Arena& arena : layout.arenas) arena.allocate(context.device);
  return layout;
}

}  // namespace

MuonUpdate::MuonUpdate(const StepContext& context, NsHardware hardware, bool overlaps, bool mirrors)
    : context_(context),
      variants_(AllVariants::chosen_by(context.settings.muon)),
      chooses_lines_(lines_chosen_by(variants_, 1, 1).has_value()),
      overlaps_(overlaps),
      norms_(at::zeros({std::ssize(context.plan.matrices)},
                       at::device(context.device).dtype(at::kDouble))) {
  const ShardPlan& plan = context.plan;
  const int me = context.comm.rank();
  BufferLayout layout = lay_out_buffer(context, hardware, overlaps);

  std::vector<std::int64_t> places(plan.matrices.size());
  std::int64_t next_place = 0;
  for (const std::vector<int>& batches : layout.wave_batches) {
    const Arena& arena = layout.arena_of(waves_.size());
    Wave& wave = waves_.emplace_back();
    for (const int index : batches) {
      const Batch& batch = plan.batches[index];
      NsMethod& method = layout.methods[index];
      method.mirrors = mirrors;
      const std::int64_t first_place = next_place;
      for (const int matrix : batch.matrices) {
        wave.matrices.push_back(matrix);
        places[matrix] = next_place++;
      }

      at::Tensor stack;
      if (batch.rank == me) {
        stack = arena.view(layout.batch_offsets[index], batch_elements(batch), method.input)
                    .view({-1, batch.shape.rows, batch.shape.cols});
        wave.batches.push_back({index, method, stack, norms_.slice(0, first_place, next_place)});
      }
      for (const int piece_index : layout.batch_pieces[index]) {
        const Piece& piece = plan.pieces[piece_index];
        wave.all_pieces.push_back(piece_index);
        if (piece.rank != me && batch.rank != me) continue;
        at::Tensor rows = batch.rank == me
                              ? stack[places[piece.matrix] - first_place].view({-1})
                              : arena.view(layout.piece_offsets[piece_index],
                                           plan.orthogonalized_elements(piece), method.input);
        if (batch.rank == me && !chooses_lines_) {
          const Matrix& matrix = plan.matrices[piece.matrix];
          rows = rows.narrow(0, (piece.first_row - matrix.first_row) * matrix.cols,
                             plan.elements(piece));
        }
        if (piece.rank == me)
          wave.pieces.push_back({piece_index, rows, rows.view(method.output())});
        if (batch.rank != me) wave.outgoing.push_back({piece_index, {batch.rank, rows}});
        if (piece.rank != me) wave.incoming.push_back({piece_index, {piece.rank, rows}});
      }
    }
    std::ranges::sort(wave.matrices);
  }
  place_in_norms_ = at::tensor(places).to(context.device);
}

std::vector<MuonUpdate::Cost> MuonUpdate::costs(const OptimizerSettings& settings,
                                                NsHardware hardware, const ShardPlan& plan,
                                                bool overlaps, Traffic& traffic) {
  std::vector<Cost> costs(plan.world_size);
  std::vector<std::int64_t> element_bytes;
  ByRank travelling(plan.world_size);
  std::int64_t largest_batch = 0;
  for (const Batch& batch : plan.batches) {
    const NsMethod method = method_of(settings, hardware, batch);
    element_bytes.push_back(static_cast<std::int64_t>(c10::elementSize(method.input)));
    largest_batch = std::max(largest_batch, whole_elements(plan, batch));
    Cost& cost = costs[batch.rank];
    cost.buffer_bytes += batch_elements(batch) * element_bytes.back();
    cost.workspace_bytes = std::max(
        cost.workspace_bytes, std::ssize(batch.matrices) *
                                  orthogonalize_bytes(method, batch.shape.rows, batch.shape.cols));
    cost.matrices += std::ssize(batch.matrices);
    cost.flops += batch.cost;
  }
  for (const Piece& piece : plan.pieces) {
    if (piece.matrix < 0 || plan.orthogonalizer(piece) == piece.rank) continue;
    const Matrix& matrix = plan.matrices[piece.matrix];
    const Shape shape = plan.batches[matrix.batch].shape;
    const std::int64_t room = plan.orthogonalized_elements(piece) * element_bytes[matrix.batch];
    costs[piece.rank].buffer_bytes += room;
    travelling[piece.rank] += room;
    // Chosen rows are taken to be spread evenly.
    const std::int64_t bytes =
        piece.rows * shape.rows / matrix.rows * shape.cols * element_bytes[matrix.batch];
    traffic.add(piece.rank, plan.orthogonalizer(piece), bytes);
    traffic.add(plan.orthogonalizer(piece), piece.rank, bytes);
  }
  if (plan.batches.empty()) return costs;
  // A buffer holds one wave: a rank's own batches, and its rows of the other ranks' batches.
  const std::int64_t waves = std::max(wave_elements(plan, overlaps), largest_batch) *
                             std::ranges::max(element_bytes) * (overlaps ? kOverlappingWaves : 1);
  for (std::size_t rank = 0; Cost& cost : costs)
    cost.buffer_bytes = std::min(cost.buffer_bytes, waves + std::min(waves, travelling[rank++]));
  return costs;
}

at::Tensor MuonUpdate::run(const std::vector<bool>& active, double lr, const GradientScale* scale,
                           StepProbe* probe, const Applied& applied) {
  const ShardPlan& plan = context_.plan;
  norms_.zero_();
  MatrixState& matrix_state = matrix_state_.emplace(context_);
  const bool may_refuse = !refusal().empty();
  const WaveVariants::OfStep of_step{
      matrix_state,
      may_refuse ? at::zeros({norms_.numel()}, norms_.options().dtype(at::kLong)) : at::Tensor(),
      lr, scale};
  std::vector<ActiveWave> active_waves;
  for (const Wave& wave : waves_) {
    ActiveWave& current = active_waves.emplace_back(ActiveWave{&wave, wave.matrices, wave.pieces});
    std::erase_if(current.matrices,
                  [&](int matrix) { return !active[plan.matrices[matrix].tensor]; });
    std::erase_if(current.pieces,
                  [&](const MuonPiece& piece) { return !active[plan.pieces[piece.index].tensor]; });
  }
  const auto wave_at = [&](std::int64_t place) {
    const bool has_work =
        place >= 0 && place < std::ssize(active_waves) && !active_waves[place].matrices.empty();
    return has_work ? &active_waves[place] : nullptr;
  };
  const std::int64_t lag = overlaps_ ? 1 : 0;
  for (std::int64_t place = -lag; place < std::ssize(active_waves) + lag; ++place) {
    if (ActiveWave* next = wave_at(place + lag)) {
      next->variants =
          std::make_unique<WaveVariants>(context_, of_step, next->matrices, next->pieces);
      take_directions(*next);
      send_rows(*next, active, /*returns=*/false);
    }
    if (ActiveWave* now = wave_at(place)) {
      now->exchange.finish(context_.comm);
      orthogonalize_wave(*now->wave, active, probe);
      send_rows(*now, active, /*returns=*/true);
    }
    if (ActiveWave* last = wave_at(place - lag)) {
      last->exchange.finish(context_.comm);
      apply(*last);
      applied(last->wave->all_pieces);
    }
  }
  matrix_state.fetch();
  const at::Tensor norms = norms_.index_select(0, place_in_norms_);
  at::Tensor flags = norms.gt(0).logical_and_(norms.lt(context_.settings.muon.eps)).to(at::kLong);
  return may_refuse ? at::cat({flags, of_step.refusals}, 0) : flags;
}

std::string MuonUpdate::refusal() const {
  std::string words;
  for (const auto& variant : variants_) words += variant->refusal();
  return words;
}

void MuonUpdate::finish() {
  if (matrix_state_) matrix_state_->store();
  matrix_state_.reset();
}

void MuonUpdate::send_rows(ActiveWave& current, const std::vector<bool>& active,
                           bool returns) const {
  for (const bool is_incoming : {true, false}) {
    for (const auto& [index, rows] :
         is_incoming ? current.wave->incoming : current.wave->outgoing) {
      const Piece& piece = context_.plan.pieces[index];
      if (!active[piece.tensor]) continue;
      const at::Tensor data =
          current.chosen ? current.chosen->part_of(rows.data, piece, is_incoming) : rows.data;
      is_incoming == returns ? current.exchange.send(rows.peer, data)
                             : current.exchange.receive(rows.peer, data);
    }
  }
  current.exchange.begin(context_.comm);
}

void MuonUpdate::take_directions(ActiveWave& current) const {
  const MuonSettings& muon = context_.settings.muon;
  std::vector<MomentumOp> ops;
  std::vector<float> momenta;
  for (const MuonPiece& piece : current.pieces) {
    const int tensor = context_.plan.pieces[piece.index].tensor;
    const std::int64_t update = context_.state.shared[tensor].updates;
    const double momentum =
        momentum_at(muon, context_.parameters[tensor].momentum.value_or(muon.momentum), update);
    const double weight =
        conventions_of(context_.settings.dialect).averages_momentum ? 1 - momentum : 1;
    momenta.push_back(static_cast<float>(momentum));
    ops.push_back({
        .count = context_.plan.elements(context_.plan.pieces[piece.index]),
        .gradient = context_.gradients.gradient(piece.index).const_data_ptr<float>(),
        .momentum = context_.state.pieces[piece.index][kMomentum].data_ptr<float>(),
        .direction = chooses_lines_ ? Elements() : elements_of(piece.direction),
        .scale = current.variants->scale,
        .keep = chooses_lines_ ? 1 : momenta.back(),
        .take = static_cast<float>(update == 1 ? weight : weight * (1 - muon.dampening)),
        .from_gradient = static_cast<float>(muon.nesterov ? weight : 0),
        .from_momentum = static_cast<float>(muon.nesterov ? momentum : 1),
    });
  }
  context_.kernels.run(ops);
  for (const auto& variant : variants_) variant->before_newton_schulz(*current.variants);
  if (chooses_lines_)
    current.chosen.emplace(context_, variants_, *current.variants, current.pieces).take(momenta);
}

void MuonUpdate::orthogonalize_wave(const Wave& wave, const std::vector<bool>& active,
                                    StepProbe* probe) {
  Communicator* const replicas = context_.replicas;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (const OwnBatch& batch : wave.batches) {
    const std::vector<int>& matrices = context_.plan.batches[batch.index].matrices;
    const auto is_active = [&](int matrix) {
      return active[context_.plan.matrices[matrix].tensor];
    };
    if (std::ranges::none_of(matrices, is_active)) continue;
    const int replica = context_.plan.batches[batch.index].replica;
    if (replicas != nullptr && replica != replicas->rank()) {
      receives.push_back({replica, batch.matrices});
      continue;
    }
    // A matrix without a gradient keeps its place, as zeros, so that the batch keeps its size.
    for (std::int64_t slot = 0; slot < std::ssize(matrices); ++slot) {
      if (!is_active(matrices[slot])) batch.matrices[slot].zero_();
    }
    orthogonalize_batch(batch);
    if (probe != nullptr) probe->see_update(matrices, batch.matrices.view(batch.method.output()));
    for (int hop = 1; replicas != nullptr && hop < replicas->world_size(); ++hop)
      sends.push_back({(replica + hop) % replicas->world_size(), batch.matrices});
  }
  if (replicas != nullptr) replicas->exchange(sends, receives);
}

void MuonUpdate::orthogonalize_batch(const OwnBatch& batch) const {
  RECORD_USER_SCOPE("newton_schulz");
  context_.mark_iterations();
  batch.norms.copy_(orthogonalize(batch.method, batch.matrices));
  context_.mark_iterations();
}

void MuonUpdate::apply(ActiveWave& current) const {
  if (current.chosen) current.chosen->put_back();
  for (const auto& variant : variants_) variant->after_newton_schulz(*current.variants);
  std::vector<MuonOp> ops;
  for (const VariantStep::Piece& piece : current.variants->pieces) {
    const VariantStep::Matrix& matrix = current.variants->matrices[piece.matrix];
    ops.push_back({
        .count = piece.rows * piece.cols,
        .master = static_cast<float*>(piece.master.data),
        .weight = elements_of(context_.weights.rows(current.pieces[ops.size()].index)),
        .update = piece.update,
        .scale = current.variants->scale,
        .step_size = matrix.step_size,
        .step_factor = matrix.step_factor,
        .retained = matrix.retained,
        .cautious = context_.settings.cautious_weight_decay,
        .factors = piece.factors,
        .retained_factor = matrix.retained_factor,
    });
  }
  context_.kernels.run(ops);
  current.chosen.reset();
  current.variants.reset();
}

}  // namespace muond
