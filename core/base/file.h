#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace muond {

namespace fs = std::filesystem;

// The calls on which durability rests, with the conventions of their POSIX namesakes. Tests
// override them to fail the Nth one. Implementations are thread-safe.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual ssize_t write(int descriptor, std::string_view bytes);
  virtual int sync(int descriptor);
  virtual int rename(const fs::path& from, const fs::path& to);

  static FileSystem& real();
};

// An open file, never inherited by child processes. Every failure throws with path and cause,
// as kAbsent or kUnreachable. Opening never waits, even for a named pipe.
class File {
 public:
  // `flags` are those of open(2).
  File(fs::path path, int flags, mode_t mode = 0666, FileSystem& system = FileSystem::real());
  File(File&& other) noexcept
      : path_(std::move(other.path_)),
        system_(other.system_),
        descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::int64_t size() const;
  // Returns fewer than `count` bytes only at the end of the file.
  [[nodiscard]] std::string read_at(std::int64_t offset, std::int64_t count) const;

  // Returns how many bytes it read.
  std::int64_t read_at(std::int64_t offset, std::span<char> bytes) const;

  void seek(std::int64_t offset);
  void write(std::string_view bytes);
  void truncate(std::int64_t size);
  // After a failure the data counts as lost: write it again, do not sync again.
  void sync();
  // Takes an exclusive lock that lasts until the file is closed or the process ends.
  [[nodiscard]] bool try_lock();

 private:
  fs::path path_;
  FileSystem* system_;
  int descriptor_;
};

[[nodiscard]] std::string read_file(const fs::path& path);

// After a crash `path` has its old contents or all of `bytes`; after a return, `bytes`.
void replace_file(const fs::path& path, std::string_view bytes, mode_t mode = 0666,
                  FileSystem& system = FileSystem::real());

// Renames, and syncs the folder that now holds `to`.
void rename_durably(const fs::path& from, const fs::path& to,
                    FileSystem& system = FileSystem::real());

void sync_directory(const fs::path& path, FileSystem& system = FileSystem::real());

// Writes and syncs a new file with the bytes of `from`, from `offset` to its end.
void copy_file_durably(const fs::path& from, const fs::path& to, std::int64_t offset = 0);

// Creates a folder and any missing parents.
void make_directories(const fs::path& path);

}  // namespace muond
