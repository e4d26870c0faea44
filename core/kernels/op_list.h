#pragma once

#include <span>
#include <variant>

#include "core/ops/element_ops.h"
#include "core/ops/normuon_ops.h"

namespace muond {

template <typename... Op>
using ListOfOneOf = std::variant<std::span<const Op>...>;

// Independent ops of one kind, which a GPU runs in one launch.
using OpList = ListOfOneOf<MomentumOp, DivideOp, MuonOp, AdamOp, BlendOp, RowFactorOp, RowDotOp,
                           SquaredNormOp, ClipOp, MagmaOp, NeuronScaleOp, KeepNormOp>;

}  // namespace muond
