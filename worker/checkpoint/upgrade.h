#pragma once

#include "core/base/file.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// `read_manifest`, with the one step of its upgrade that needs the model. In formats 1 and 2, a
// `transformers` model's fused and transposed weights were saved in Muon's order, and the manifest
// did not say so. Outside a Python process, which has no such model, the step is left out.
[[nodiscard]] v1::Manifest read_upgraded_manifest(const fs::path& checkpoint);

}  // namespace muond
