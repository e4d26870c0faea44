#pragma once

#include "core/base/file.h"
#include "muond/v1/coordinator.pb.h"

namespace muond {

// Writes the weights of a verified checkpoint to `folder`, with their config if the model is one of
// `transformers`. `adapter` is where its `model.lora.from` is now. Throws kInvalid for options that
// the run cannot meet.
void export_model(const fs::path& checkpoint, const fs::path& folder,
                  const v1::ExportOptions& options, const std::string& adapter);

}  // namespace muond
