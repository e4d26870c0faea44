#pragma once

#include "core/base/file.h"

namespace muond {

// Writes a verified checkpoint's masters as model.safetensors in `folder`, with the config.json
// that `transformers` needs. It holds a few megabytes at a time, never the model, but a model
// that `transformers` trained is loaded whole, and written by that library.
void export_model(const fs::path& checkpoint, const fs::path& folder);

}  // namespace muond
