#pragma once

#include "core/state/row_index.h"
#include "models/data/safetensors.h"
#include "models/decoder/decoder_layout.h"

namespace muond {

// Both write saved masters as a safetensors file, and hold one matrix at a time at most.

void write_weights(const RowIndex& reader, const std::vector<NamedShape>& tensors, File& to);

// As the family's own files hold them, with LoRA's adapters merged in.
void write_decoder(const RowIndex& reader, const DecoderLayout& layout, File& to);

}  // namespace muond
