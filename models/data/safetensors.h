#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "models/data/input_file.h"

namespace muond {

// A safetensors file.
class SafetensorsFile {
 public:
  struct Entry {
    at::ScalarType type;
    std::vector<std::int64_t> shape;
    InputFile file;
    // In bytes.
    std::int64_t offset = 0;
    std::int64_t size = 0;
  };

  // Checks the whole header. Throws kInvalid, naming the file and the fault. `key` is InputFile's.
  SafetensorsFile(const std::string& key, const fs::path& path);

  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }
  [[nodiscard]] const InputFile& file() const { return file_; }

  // Copies `count` elements from `first` on, as FP32.
  [[nodiscard]] static at::Tensor read(const Entry& entry, std::int64_t first, std::int64_t count);

 private:
  InputFile file_;
  std::map<std::string, Entry> entries_;
};

// The name that a file's header gives this type.
[[nodiscard]] std::string_view safetensors_type_name(at::ScalarType type);

struct NamedShape {
  std::string name;
  std::vector<std::int64_t> shape;
  at::ScalarType type = at::kFloat;
};

// The start of a file whose tensors follow in this order.
[[nodiscard]] std::string safetensors_header(const std::vector<NamedShape>& tensors);

// The tensor must be contiguous, and on the CPU.
[[nodiscard]] inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace muond
