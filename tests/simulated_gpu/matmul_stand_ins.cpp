#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/stand_ins.h"

namespace simulated_gpu {
namespace {

using torch::jit::Stack;

at::Tensor multiply(const Call& call, const at::Tensor& left, const at::Tensor& right) {
  if (left.dtype() != right.dtype())
    fault(call.name(), " got factors of ", left.dtype(), " and ", right.dtype());
  count(Counted::kFlops, call.name(), 2 * left.numel() * right.size(-1));
  return widened(left).matmul(widened(right));
}

// mm, bmm, addmm and baddbmm, in place or not, and with or without an FP32 result. The CPU has most
// of these, but without AVX-512 it is many times slower in 16 bits.
Stack matmul(const Call& call) {
  const bool adds = !call["beta"].isNone();
  const bool is_batched = !call["batch1"].isNone();
  const at::Tensor self = call.tensor("self");
  const at::Tensor left = !adds ? self : call.tensor(is_batched ? "batch1" : "mat1");
  const at::Tensor right = call.tensor(is_batched ? "batch2" : "mat2");
  const at::ScalarType type =
      call["out_dtype"].toOptional<at::ScalarType>().value_or(left.scalar_type());
  const at::Tensor out = call.name().ends_with('_') ? self : call.tensor("out");
  if (left.dim() != right.dim() || self.dim() > left.dim()) fault(call.name(), " got bad shapes");
  if ((out.defined() && out.scalar_type() != type) ||
      (self.scalar_type() != type && self.dtype() != left.dtype()))
    fault(call.name(), " got an addend or a result of another type than ", type);

  const at::Tensor result = multiply(call, left, right);
  if (adds) result.mul_(call["alpha"].toScalar());
  if (adds && !call["beta"].toScalar().equal(0))
    result.add_(widened(self), call["beta"].toScalar());
  if (!out.defined()) return {result.to(type)};
  if (out.sizes() != result.sizes()) out.resize_(result.sizes());
  return {out.copy_(result)};
}

// A matrix must lie by rows or by columns, in lines that start on 16 bytes.
void check_grouped_operand(const at::Tensor& matrix) {
  const std::int64_t line = matrix.stride(matrix.stride(-1) == 1 ? -2 : -1);
  const std::int64_t group = matrix.dim() == 3 ? matrix.stride(0) : 0;
  const auto starts = reinterpret_cast<std::uintptr_t>(matrix.const_data_ptr()) |
                      static_cast<std::uintptr_t>((line | group) * matrix.element_size());
  if ((matrix.stride(-1) != 1 && matrix.stride(-2) != 1) || starts % 16 != 0)
    fault("_grouped_mm needs strides that are multiples of 16 bytes, and got ", matrix.strides());
}

// As on Hopper, where only BF16 has a kernel that reads the offsets on the device. The rows past
// the last group stay unwritten. So, with the defect `empty_groups`, does a sum over no rows.
Stack grouped_matmul(const Call& call) {
  constexpr std::int64_t kMostGroups = 1023;
  const at::Tensor left = call.tensor("self");
  const at::Tensor right = call.tensor("mat2");
  const at::Tensor ends = call.tensor("offs");
  check_grouped_operand(left);
  check_grouped_operand(right);
  if (left.dim() != 2 || !ends.defined() || ends.scalar_type() != at::kInt ||
      ends.numel() > kMostGroups || (right.dim() == 3 && right.size(0) != ends.numel()))
    fault("_grouped_mm takes a matrix, and one int32 offset for each of up to 1023 groups");
  const bool has_kernel = left.scalar_type() == at::kBFloat16;
  if (!has_kernel) host_waits_for(position_of(call.stream()), "_grouped_mm");

  std::vector<at::Tensor> results;
  std::int64_t first = 0;
  for (std::int64_t group = 0; group < ends.numel(); ++group) {
    const auto end = ends[group].item<std::int64_t>();
    results.push_back(right.dim() == 3
                          ? multiply(call, left.slice(0, first, end), right[group])
                          : multiply(call, left.slice(1, first, end), right.slice(0, first, end)));
    if (end == std::exchange(first, end) && has_kernel && has_defect("empty_groups"))
      results.back().fill_(NAN);
  }
  if (right.dim() == 2) return {at::stack(results).to(left.dtype())};
  results.push_back(results.back().new_full({left.size(0) - first, right.size(2)}, NAN));
  return {at::cat(results).to(left.dtype())};
}

}  // namespace

StandIns matmul_stand_ins() {
  StandIns all{{"_grouped_mm", grouped_matmul}, {"addmm_", matmul}, {"baddbmm_", matmul}};
  for (const std::string name : {"mm", "bmm", "addmm", "baddbmm"}) {
    for (const char* overload : {"", ".out", ".dtype", ".dtype_out"}) all[name + overload] = matmul;
  }
  return all;
}

}  // namespace simulated_gpu
