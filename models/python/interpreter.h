#pragma once

#include <nlohmann/json.hpp>

#include "models/workload.h"

namespace muond {

// A request to python/muond/_worker/answers.py, or its reply.
struct Message {
  nlohmann::json about;
  std::vector<at::Tensor> tensors;
};

// Calls the method `name` of the Python process that this library runs in. The two sides meet in
// PyTorch's dispatcher, so this library links no Python, and serves every version of it. Until the
// call returns, Python may announce stages and add gradients to `pass`.
//
// Throws TaskError for an exception in the task's code.
Message ask_python(const std::string& name, const Message& request, Pass* pass = nullptr);

}  // namespace muond
