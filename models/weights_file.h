#pragma once

#include "core/state/row_index.h"
#include "models/data/safetensors.h"
#include "models/decoder/decoder_layout.h"

// Saved masters as safetensors files. One matrix at most is in memory at a time.
namespace muond {

// A tensor to write. `produce` passes on its elements in order, in as many parts as it likes.
struct OutgoingTensor {
  using Take = std::function<void(const at::Tensor&)>;

  NamedShape about;
  std::function<void(const Take&)> produce;
};
using OutgoingTensors = std::vector<OutgoingTensor>;

// The arguments of these three outlive the result, whose weights have the type `type`.

// A module's `state_dict`: each parameter under all of its names, and any `buffers` as they are.
[[nodiscard]] OutgoingTensors module_tensors(const RowIndex& reader,
                                             const std::vector<ParameterSpec>& parameters,
                                             const SafetensorsFile* buffers, at::ScalarType type);
// The weights as the family's own files hold them, with LoRA's adapters merged in.
[[nodiscard]] OutgoingTensors decoder_tensors(const RowIndex& reader, const DecoderLayout& layout,
                                              at::ScalarType type);
// Only what trained, and these other `tensors`, under the names that `peft` gives them.
[[nodiscard]] OutgoingTensors adapter_tensors(const RowIndex& reader, const DecoderLayout& layout,
                                              at::ScalarType type, OutgoingTensors tensors);

// Writes `file`, or if that would pass `most_bytes`, numbered shards and their index beside it. 0
// is no limit, and a larger tensor has a shard to itself. Throws kInvalid for a weight that its
// type cannot hold.
void write_weights(const OutgoingTensors& tensors, const fs::path& file, std::int64_t most_bytes);

}  // namespace muond
