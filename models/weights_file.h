#pragma once

#include "core/state/row_index.h"
#include "models/data/safetensors.h"
#include "models/decoder/decoder_layout.h"

namespace muond {

// Both write saved masters as a safetensors file, and hold one matrix at a time at most.

// As a module's `state_dict`: each parameter under all of its names, and any `buffers`.
void write_module(const RowIndex& reader, const std::vector<ParameterSpec>& parameters,
                  const SafetensorsFile* buffers, File& to);

// As the family's own files hold them, with LoRA's adapters merged in.
void write_decoder(const RowIndex& reader, const DecoderLayout& layout, File& to);

}  // namespace muond
