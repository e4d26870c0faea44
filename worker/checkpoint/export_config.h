#pragma once

#include <string>

#include "models/decoder/decoder_layout.h"
#include "muond/v1/job.pb.h"

// The JSON files beside a built-in model's exported weights.
namespace muond {

// config.json. `dtype` is PyTorch's name of the weights' type.
[[nodiscard]] std::string hugging_face_config(const v1::Model& model, const std::string& dtype);

// adapter_config.json.
[[nodiscard]] std::string adapter_config(const v1::Model& model, const DecoderLayout& layout);

}  // namespace muond
