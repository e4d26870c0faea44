#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "models/workload.h"

namespace muond {

// What a call returned, by the names in its schema.
class Reply {
 public:
  Reply(const c10::FunctionSchema& schema, std::vector<c10::IValue> values)
      : schema_(schema), values_(std::move(values)) {}

  template <typename Value>
  [[nodiscard]] Value get(std::string_view name) const {
    const auto found = std::ranges::find(schema_.returns(), name, &c10::Argument::name);
    return values_.at(found - schema_.returns().begin()).to<Value>();
  }

 private:
  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> values_;
};

// Calls a method of python/muond/_worker/calls.py, in the Python process that this library runs in.
// The two sides meet in PyTorch's dispatcher, which holds both to the schemas in interpreter.cpp.
// So this library links no Python, and serves every version of it. Until the call returns, Python
// may announce stages and add gradients to `pass`.
//
// Throws TaskError for an exception in the task's code.
Reply call_python(const std::string& name, std::vector<c10::IValue> arguments = {},
                  Pass* pass = nullptr);

// Whether there is a Python to call.
[[nodiscard]] bool is_python_process();

}  // namespace muond
