#include "core/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "core/base/fail.h"

namespace muond {

ssize_t FileSystem::write(int descriptor, std::string_view bytes) {
  return ::write(descriptor, bytes.data(), bytes.size());
}

int FileSystem::sync(int descriptor) { return ::fsync(descriptor); }

int FileSystem::rename(const fs::path& from, const fs::path& to) {
  return ::rename(from.c_str(), to.c_str());
}

FileSystem& FileSystem::real() {
  static FileSystem system;
  return system;
}

File::File(fs::path path, int flags, mode_t mode, FileSystem& system)
    : path_(std::move(path)),
      system_(&system),
      descriptor_(::open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode)) {
  if (descriptor_ < 0) fail_system("open", path_);
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_system("measure", path_);
  return status.st_size;
}

std::int64_t File::read_at(std::int64_t offset, std::span<char> bytes) const {
  std::int64_t done = 0;
  while (done < std::ssize(bytes)) {
    const ssize_t got =
        ::pread(descriptor_, bytes.data() + done, bytes.size() - done, offset + done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) fail_system("read", path_);
    if (got > 0) done += got;
  }
  return done;
}

std::string File::read_at(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  bytes.resize(read_at(offset, bytes));
  return bytes;
}

void File::seek(std::int64_t offset) {
  if (::lseek(descriptor_, offset, SEEK_SET) < 0) fail_system("seek in", path_);
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = system_->write(descriptor_, bytes);
    if (written < 0 && errno != EINTR) fail_system("write", path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void File::truncate(std::int64_t size) {
  if (::ftruncate(descriptor_, size) != 0) fail_system("truncate", path_);
}

void File::sync() {
  if (system_->sync(descriptor_) != 0) fail_system("sync", path_);
}

bool File::try_lock() {
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) fail_system("lock", path_);
  return false;
}

std::string read_file(const fs::path& path) {
  const File file(path, O_RDONLY);
  return file.read_at(0, file.size());
}

void replace_file(const fs::path& path, std::string_view bytes, mode_t mode, FileSystem& system) {
  const fs::path temporary = path.string() + ".new";
  File file(temporary, O_WRONLY | O_CREAT | O_TRUNC, mode, system);
  file.write(bytes);
  file.sync();
  rename_durably(temporary, path, system);
}

void rename_durably(const fs::path& from, const fs::path& to, FileSystem& system) {
  if (system.rename(from, to) != 0) fail_system("rename to", to);
  sync_directory(to.parent_path(), system);
}

void sync_directory(const fs::path& path, FileSystem& system) {
  File(path, O_RDONLY | O_DIRECTORY, 0, system).sync();
}

void copy_file_durably(const fs::path& from, const fs::path& to, std::int64_t offset) {
  constexpr std::int64_t kChunkBytes = 1 << 20;
  const File source(from, O_RDONLY);
  File copy(to, O_WRONLY | O_CREAT | O_TRUNC, static_cast<mode_t>(fs::status(from).permissions()));
  for (std::string chunk; !(chunk = source.read_at(offset, kChunkBytes)).empty();
       offset += std::ssize(chunk)) {
    copy.write(chunk);
  }
  copy.sync();
}

void make_directories(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail_system("create", path, error.value());
}

}  // namespace muond
