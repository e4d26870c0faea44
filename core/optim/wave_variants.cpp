#include "core/optim/wave_variants.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "core/kernels/staging.h"

namespace muond {
namespace {

float& number_of(const StepContext& context, std::string_view kind, const Matrix& matrix) {
  return context.state.shared[matrix.tensor].per_matrix.find(kind)->second[matrix.index_in_tensor];
}

template <std::size_t kIndex = 0>
OpList list_of(const std::type_info& type, const void* ops, std::size_t count) {
  if constexpr (kIndex == std::variant_size_v<OpList>) {
    throw std::logic_error("a variant's `Ops` lacks an op that it runs");
  } else {
    using Op = std::variant_alternative_t<kIndex, OpList>::value_type;
    if (type == typeid(Op)) return std::span(static_cast<const Op*>(ops), count);
    return list_of<kIndex + 1>(type, ops, count);
  }
}

}  // namespace

MatrixState::MatrixState(const StepContext& context) : context_(context) {
  for (const StateKind& kind : state_kinds(context.settings, Route::kMuon)) {
    if (kind.per != StateKind::Per::kMatrix) continue;
    std::vector<float> numbers;
    numbers.reserve(context.plan.matrices.size());
    for (const Matrix& matrix : context.plan.matrices)
      numbers.push_back(number_of(context, kind.name, matrix));
    by_kind_[kind.name] = send_to(context.device, at::tensor(numbers));
  }
}

void MatrixState::fetch() {
  for (auto& [kind, numbers] : by_kind_) numbers = fetch_later(numbers);
}

void MatrixState::store() const {
  for (const auto& [kind, numbers] : by_kind_) {
    for (const auto* number = numbers.const_data_ptr<float>();
         const Matrix& matrix : context_.plan.matrices)
      number_of(context_, kind, matrix) = *number++;
  }
}

WaveVariants::WaveVariants(const StepContext& context, const OfStep& step, std::vector<int> in_plan,
                           std::span<const MuonPiece> own_pieces)
    : context_(context), step_(step), in_plan_(std::move(in_plan)) {
  const ShardPlan& plan = context.plan;
  const int me = context.comm.rank();
  scale = step.scale;
  for (const int index : in_plan_) {
    const muond::Matrix& matrix = plan.matrices[index];
    const Parameter& parameter = context.parameters[matrix.tensor];
    const double lr = step.lr * parameter.lr_scale;
    const std::span<const muond::Piece> parts = plan.pieces_of(matrix);
    const bool is_here = std::ranges::count(parts, me, &muond::Piece::rank) > 0;
    const int orthogonalizer = plan.batches[matrix.batch].rank;
    const bool is_split =
        parts.size() > 1 &&
        std::ranges::count(parts, orthogonalizer, &muond::Piece::rank) < std::ssize(parts);
    matrices.push_back({
        .rows = matrix.rows,
        .cols = matrix.cols,
        .is_split = is_split,
        .is_here = is_here,
        .step_size = lr * update_scale(context.settings.muon, parameter, matrix.rows),
        .retained = static_cast<float>(1 - lr * weight_decay_of(parameter, context.settings)),
        .needs_choice = is_here || (is_split && orthogonalizer == me),
    });
  }
  for (const MuonPiece& buffers : own_pieces) {
    const muond::Piece& piece = plan.pieces[buffers.index];
    const Parameter& parameter = context.parameters[piece.tensor];
    piece_indices_.push_back(buffers.index);
    pieces.push_back({
        .matrix = place_of(piece.matrix),
        .first_row = piece.first_row - plan.matrices[piece.matrix].first_row,
        .rows = piece.rows,
        .cols = parameter.cols,
        .neuron_size = parameter.neuron_size,
        .neuron_group = parameter.neuron_group,
        .gradient = elements_of(context.gradients.gradient(buffers.index)),
        .momentum = elements_of(context.state.pieces[buffers.index][kMomentum]),
        .master = elements_of(context.state.pieces[buffers.index][kMaster]),
        .update = elements_of(buffers.update),
    });
  }
}

std::int64_t WaveVariants::place_of(int index) const {
  return std::ranges::lower_bound(in_plan_, index) - in_plan_.begin();
}

at::Tensor& WaveVariants::state_of(const StateKind& kind, const Piece& piece) const {
  return context_.state.pieces[piece_indices_[&piece - pieces.data()]][kind];
}

float* WaveVariants::piece_state(const StateKind& kind, const Piece& piece) const {
  return state_of(kind, piece).data_ptr<float>();
}

std::int64_t WaveVariants::state_width(const StateKind& kind, const Piece& piece) const {
  return state_of(kind, piece).size(1);
}

float* WaveVariants::matrix_state(const StateKind& kind, std::int64_t matrix) const {
  return step_.matrix_state.on_device(kind.name, in_plan_[matrix]);
}

std::int64_t* WaveVariants::refusal_of(std::int64_t matrix) const {
  return step_.refusals.data_ptr<std::int64_t>() + in_plan_[matrix];
}

Elements WaveVariants::zero_elements(std::int64_t count, c10::ScalarType type) {
  return elements_of(
      scratch_.emplace_back(at::zeros({count}, at::device(context_.device).dtype(type))));
}

std::int64_t* WaveVariants::zeros(std::int64_t count) {
  return static_cast<std::int64_t*>(zero_elements(count, at::kLong).data);
}

const at::Tensor& WaveVariants::scratch_with(const void* address) const {
  return *std::ranges::find_if(scratch_, [=](const at::Tensor& tensor) {
    const auto* start = static_cast<const char*>(tensor.const_data_ptr());
    return !std::less<const void*>()(address, start) &&
           std::less<const void*>()(address, start + tensor.numel() * tensor.element_size());
  });
}

void WaveVariants::sum_over_ranks(const std::int64_t* sums) {
  context_.comm.sum_in_place(scratch_with(sums));
}

void* WaveVariants::allocate(std::int64_t count, c10::ScalarType type) {
  return scratch_.emplace_back(at::empty({count}, at::device(context_.device).dtype(type)))
      .data_ptr();
}

void WaveVariants::run_ops(const std::type_info& type, const void* ops, std::size_t count) const {
  context_.kernels.run(list_of(type, ops, count));
}

}  // namespace muond
