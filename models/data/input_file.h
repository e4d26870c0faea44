#pragma once

#include "core/base/hash.h"
#include "models/data/safetensors.h"

// Files that a job names. Each function throws kInvalid for the job's `key`.
namespace muond {

// Refuses anything but a regular file that is not empty.
[[nodiscard]] MappedFile map_input(const std::string& key, const fs::path& path);
[[nodiscard]] SafetensorsFile open_safetensors(const std::string& key, const fs::path& path);

// Throws if a file that this process has opened as above has since been written to in place, which
// its mapping would follow. Thread-safe.
void check_inputs_unchanged();

// Visits all of a mapped file's `bytes` up to 256 MiB. Of more it visits 256 evenly spaced MiB,
// each starting at a multiple of 8, so that starting a run never has to read terabytes. Each block
// then leaves the process's resident memory.
void sample_blocks(std::string_view bytes, const std::function<void(std::string_view)>& visit);

// Covers the size, and `sample_blocks`.
void add_file_to_digest(std::string_view bytes, Hasher& digest);

}  // namespace muond
