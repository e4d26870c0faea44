#include "models/decoder/hopper_attention.h"

#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "models/decoder/fused.h"
#include "models/decoder/kernels/decoder_gpu.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

// [tokens, heads * width], as TMA can read it.
at::Tensor aligned_rows(const at::Tensor& heads) {
  const at::Tensor rows = as_rows(heads, 2);
  return rows.storage_offset() % 8 == 0 && rows.stride(0) % 8 == 0
             ? rows
             : rows.clone(at::MemoryFormat::Contiguous);
}

AttentionOp::Heads heads_of(const at::Tensor& rows) {
  return {rows.data_ptr<at::BFloat16>(), rows.stride(0)};
}

// The passes keep these, of which the first four are by `aligned_rows`.
enum Kept : std::uint8_t { kQueries, kKeys, kValues, kOutput, kStarts, kNotes };

// All but the notes and the gradients.
AttentionOp op_of(const Tensors& kept, std::int64_t width, std::int64_t longest,
                  std::int64_t window) {
  const at::Tensor& starts = kept[kStarts];
  const std::int64_t tokens = kept[kQueries].size(0);
  return {.tokens = static_cast<int>(tokens),
          .parts = static_cast<int>(starts.defined() ? starts.numel() - 1 : tokens / longest),
          .longest = static_cast<int>(longest),
          .starts = starts.defined() ? starts.const_data_ptr<std::int32_t>() : nullptr,
          .window = static_cast<int>(window > 0 ? std::min(window, longest) : longest),
          .heads = static_cast<int>(kept[kQueries].size(1) / width),
          .key_heads = static_cast<int>(kept[kKeys].size(1) / width),
          .width = static_cast<int>(width),
          .queries = heads_of(kept[kQueries]),
          .keys = heads_of(kept[kKeys]),
          .values = heads_of(kept[kValues]),
          .output = heads_of(kept[kOutput])};
}

struct HopperAttention : torch::autograd::Function<HopperAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& queries,
                            const at::Tensor& keys, const at::Tensor& values,
                            at::Tensor* largest_logits, const Reach& reach) {
    const std::int64_t width = queries.size(3);
    const std::int64_t longest =
        reach.starts.defined() ? std::ranges::max(reach.parts) : queries.size(1);
    at::Tensor output = queries.new_empty(queries.sizes());
    Tensors kept{aligned_rows(queries), aligned_rows(keys), aligned_rows(values),
                 aligned_rows(output), reach.starts};
    AttentionOp op = op_of(kept, width, longest, reach.window);
    const at::Tensor notes = queries.new_empty({op.heads, op.notes_per_head(), 2}, at::kFloat);
    // The kernel leaves the gaps between the parts' notes as they are.
    if (largest_logits != nullptr) notes.fill_(-INFINITY);
    op.notes = static_cast<AttentionOp::Note*>(notes.data_ptr());
    decoder_gpu().run(op);
    if (largest_logits != nullptr)
      *largest_logits = notes.select(2, 1).amax(1).div_(std::sqrt(static_cast<double>(width)));

    kept[kOutput] = output;
    kept.push_back(notes);
    context->save_for_backward(kept);
    context->saved_data = {{"longest", longest}, {"window", reach.window}};
    return output;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    Tensors kept = context->get_saved_variables();
    kept[kOutput] = aligned_rows(kept[kOutput]);
    const at::IntArrayRef sizes = gradients[0].sizes();
    AttentionOp op = op_of(kept, sizes[3], context->saved_data["longest"].toInt(),
                           context->saved_data["window"].toInt());
    const at::Tensor of_output = aligned_rows(gradients[0]);
    Tensors results =
        of_output.new_empty({sizes[0], sizes[1], op.heads + 2 * op.key_heads, op.width})
            .split_with_sizes({op.heads, op.key_heads, op.key_heads}, 2);
    op.notes = static_cast<AttentionOp::Note*>(kept[kNotes].data_ptr());
    op.of_output = heads_of(of_output);
    op.of_queries = heads_of(as_rows(results[0], 2));
    op.of_keys = heads_of(as_rows(results[1], 2));
    op.of_values = heads_of(as_rows(results[2], 2));
    decoder_gpu().run(op);
    results.resize(5);
    return results;
  }
};

}  // namespace

at::Tensor attend_on_hopper(const at::Tensor& queries, const at::Tensor& keys,
                            const at::Tensor& values, at::Tensor* largest_logits,
                            const Reach& reach) {
  const std::int64_t width = queries.size(3);
  if (queries.scalar_type() != at::kBFloat16 || (width != 64 && width != 128) ||
      queries.numel() == 0 || !decoder_gpu().is_hopper())
    return {};
  return HopperAttention::apply(queries, keys, values, largest_logits, reach);
}

}  // namespace muond::ops
