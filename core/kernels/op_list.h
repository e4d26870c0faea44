#pragma once

#include <span>
#include <variant>

#include "core/ops/line_ops.h"
#include "core/variants/variants.h"

namespace muond {

template <typename... OfVariants>
auto list_of_one_op(std::tuple<OfVariants...>)
    -> std::variant<std::span<const MomentumOp>, std::span<const DivideOp>, std::span<const MuonOp>,
                    std::span<const AdamOp>, std::span<const BlendOp>, std::span<const RowFactorOp>,
                    std::span<const RowDotOp>, std::span<const SquaredNormOp>,
                    std::span<const ClipOp>, std::span<const ChosenLinesOp>,
                    std::span<const OfVariants>...>;

// Independent ops of one kind, which a GPU runs in one launch.
using OpList = decltype(list_of_one_op(AllVariants::Ops()));

}  // namespace muond
