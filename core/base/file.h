#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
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

// An open file, never inherited by child processes. Every failure throws with path and cause.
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

// A whole file, mapped read-only. Its pages are read on demand and shared between processes.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return bytes_; }

  // Lets the pages around a part of some mapped file leave this process's resident memory. They
  // stay readable, and in the system's cache.
  static void release(std::string_view part);

 private:
  std::string_view bytes_;
};

[[nodiscard]] std::string read_file(const fs::path& path);

// After a crash `path` has its old contents or all of `bytes`; after a return, `bytes`.
void replace_file(const fs::path& path, std::string_view bytes, mode_t mode = 0666,
                  FileSystem& system = FileSystem::real());

// Renames, and syncs the folder that now holds `to`.
void rename_durably(const fs::path& from, const fs::path& to,
                    FileSystem& system = FileSystem::real());

void sync_directory(const fs::path& path, FileSystem& system = FileSystem::real());

// Creates a folder and any missing parents.
void make_directories(const fs::path& path);

}  // namespace muond
