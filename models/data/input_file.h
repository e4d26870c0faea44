#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "core/base/hash.h"

namespace muond {

// What is known of a file's contents. stored_run.proto describes the fields.
struct InputRecord {
  std::string key;
  std::string path;
  std::string digest;
  bool sampled = false;
  std::string stamp;
};

// A file that training reads. It is read with calls, not mapped, so that a failed read is an error
// to wait out and not a signal, and so that a job may have any number of files. Copies share one
// file. Thread-safe.
//
// Errors name the job's `key`. They are kUnreachable, or else kInvalid.
class InputFile {
 public:
  // Refuses anything but a regular file that is not empty. A file without a `key` is not an input
  // of the job, and the functions below leave it out.
  InputFile(std::string key, fs::path path);

  [[nodiscard]] const fs::path& path() const;
  [[nodiscard]] std::int64_t size() const;

  // Once the inputs are bound, these throw rather than return anything but the bound contents.
  void read(std::int64_t offset, std::span<char> bytes) const;
  // Stops at the file's end.
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;

  // Visits the bytes from `offset` on, all of them up to 256 MiB. Of more it visits 256 evenly
  // spaced MiB, each a multiple of 8 after `offset`. `visit` gets a block's offset and length.
  void sample_blocks(std::int64_t offset,
                     const std::function<void(std::int64_t, std::int64_t)>& visit) const;
  // Covers the size from `offset` on, and `sample_blocks`.
  void add_to_digest(Hasher& digest, std::int64_t offset = 0) const;

  // The digest of all its contents, which are read unless `bind_inputs` has read them in full.
  [[nodiscard]] std::string digest() const;

  class State;

 private:
  std::shared_ptr<State> state_;
};

// Binds every input that is open in this process to its present contents, and returns them in the
// order of their opening. A file is read in full unless `known` has it with its present stamp.
std::vector<InputRecord> bind_inputs(const std::vector<InputRecord>& known);

// Throws if a bound input has been written to, and now has other contents.
void check_inputs_unchanged();

}  // namespace muond
