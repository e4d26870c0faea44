#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "core/base/file.h"

namespace muond {

// A mapped safetensors file.
class SafetensorsFile {
 public:
  struct Entry {
    at::ScalarType type;
    std::vector<std::int64_t> shape;
    std::string_view bytes;
  };

  // Checks the whole header. Throws kInvalid, naming the file and the fault.
  explicit SafetensorsFile(const fs::path& path);

  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }
  [[nodiscard]] std::string_view bytes() const { return file_.bytes(); }

  // Copies `count` elements from `first` on, as FP32. Only their pages are read.
  [[nodiscard]] static at::Tensor read(const Entry& entry, std::int64_t first, std::int64_t count);

 private:
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

// The name that a file's header gives this type.
[[nodiscard]] std::string_view safetensors_type_name(at::ScalarType type);

struct NamedShape {
  std::string name;
  std::vector<std::int64_t> shape;
};

// The start of a file whose FP32 tensors follow in this order.
[[nodiscard]] std::string safetensors_header(const std::vector<NamedShape>& tensors);

// The tensor must be contiguous, and on the CPU.
[[nodiscard]] inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace muond
