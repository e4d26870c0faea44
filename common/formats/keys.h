#pragma once

#include <google/protobuf/descriptor.h>

#include "muond/v1/key.pb.h"

namespace muond {

// A field's `key` option, with what the presets and the model families say of it: its defaults, the
// families that take it, and the choices of `model.type`.
[[nodiscard]] const v1::Key& key_of(const google::protobuf::FieldDescriptor& field);

}  // namespace muond
