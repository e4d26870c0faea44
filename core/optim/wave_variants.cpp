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

WaveVariants::WaveVariants(const StepContext& context, const MatrixState& matrix_state,
                           std::vector<int> matrices, std::span<const MuonPiece> own_pieces,
                           const GradientScale* gradient_scale)
    : context_(context), matrix_state_(matrix_state), matrices_(std::move(matrices)) {
  scale = gradient_scale;
  step_factors.resize(matrices_.size());
  for (const MuonPiece& buffers : own_pieces) {
    const muond::Piece& piece = context.plan.pieces[buffers.index];
    const Parameter& parameter = context.parameters[piece.tensor];
    piece_indices_.push_back(buffers.index);
    pieces.push_back({
        .matrix = std::ranges::lower_bound(matrices_, piece.matrix) - matrices_.begin(),
        .rows = piece.rows,
        .cols = parameter.cols,
        .neuron_size = parameter.neuron_size,
        .neuron_group = parameter.neuron_group,
        .gradient = elements_of(context.gradients.gradient(buffers.index)),
        .momentum = elements_of(context.state.pieces[buffers.index][kMomentum]),
        .update = elements_of(buffers.update),
    });
  }
}

float* WaveVariants::piece_state(const StateKind& kind, const Piece& piece) const {
  return context_.state.pieces[piece_indices_[&piece - pieces.data()]][kind].data_ptr<float>();
}

float* WaveVariants::matrix_state(const StateKind& kind, std::int64_t matrix) const {
  return matrix_state_.on_device(kind.name, matrices_[matrix]);
}

std::int64_t* WaveVariants::exact_sums(std::int64_t count) {
  return scratch_
      .emplace_back(
          at::zeros({count, exact_sum::kWords}, at::device(context_.device).dtype(at::kLong)))
      .data_ptr<std::int64_t>();
}

void WaveVariants::sum_over_ranks(const std::int64_t* sums) {
  context_.comm.sum_in_place(*std::ranges::find_if(
      scratch_, [=](const at::Tensor& tensor) { return tensor.const_data_ptr() == sums; }));
}

void* WaveVariants::allocate(std::int64_t count, c10::ScalarType type) {
  return scratch_.emplace_back(at::empty({count}, at::device(context_.device).dtype(type)))
      .data_ptr();
}

void WaveVariants::run_ops(const std::type_info& type, const void* ops, std::size_t count) const {
  context_.kernels.run(list_of(type, ops, count));
}

}  // namespace muond
