#pragma once

#include <cstdlib>
#include <string>

namespace muond {

// The CUDA kernels, NCCL and MPI are libraries of their own beside the core's. They are loaded on
// first use, so that a host needs only what its jobs use. Both calls throw kRefused, with the
// loader's reason and then `advice`.

// Loads a library for good, and makes its symbols available to later ones.
void* load_library(const std::string& path, const std::string& advice);

// The library of the tests' GPU simulator, which replaces the parts `cuda` and `nccl`; or null.
[[nodiscard]] inline const char* simulated_gpu_library() {
  return std::getenv("MUOND_SIMULATED_GPU");
}

inline constexpr const char* kSimulatorWarning = "the device cuda is a simulator here, and no GPU";

// Loads libmuond_NAME.so, and returns the address of its symbol muond_NAME_entry.
[[nodiscard]] void* load_part(const std::string& name, const std::string& advice);

// The folder, with its last slash, of the loaded library that holds `address`.
[[nodiscard]] std::string folder_of_library(const void* address);

}  // namespace muond
