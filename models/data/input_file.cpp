#include "models/data/input_file.h"

#include <sys/stat.h>

#include <mutex>

#include "core/base/fail.h"

namespace muond {
namespace {

struct Input {
  std::string key;
  fs::path path;
  struct stat when_opened;
};

std::mutex inputs_mutex;
std::vector<Input> inputs;

void remember(const std::string& key, const fs::path& path) {
  Input input{key, path, {}};
  if (::stat(path.c_str(), &input.when_opened) != 0) fail_system("read", path);
  const std::scoped_lock lock(inputs_mutex);
  inputs.push_back(std::move(input));
}

}  // namespace

void check_inputs_unchanged() {
  const std::scoped_lock lock(inputs_mutex);
  for (const auto& [key, path, before] : inputs) {
    struct stat now{};
    // A file that was removed or replaced stays mapped as it was.
    if (::stat(path.c_str(), &now) != 0 || now.st_ino != before.st_ino) continue;
    if (now.st_mtim.tv_sec == before.st_mtim.tv_sec &&
        now.st_mtim.tv_nsec == before.st_mtim.tv_nsec)
      continue;
    refuse_key(key, "{} was written to while the run read it; put it back, and resume",
               path.string());
  }
}

MappedFile map_input(const std::string& key, const fs::path& path) {
  try {
    if (!fs::is_regular_file(path))
      fail(ErrorKind::kInvalid, "there is no file at {}", path.string());
    remember(key, path);
    MappedFile file(path);
    if (file.bytes().empty()) fail(ErrorKind::kInvalid, "{} is empty", path.string());
    return file;
  } catch (const std::exception& error) {
    refuse_key(key, "{}", error.what());
  }
}

SafetensorsFile open_safetensors(const std::string& key, const fs::path& path) {
  std::ignore = map_input(key, path);
  try {
    return SafetensorsFile(path);
  } catch (const Error& error) {
    refuse_key(key, "{}", error.what());
  }
}

void sample_blocks(std::string_view bytes, const std::function<void(std::string_view)>& visit) {
  constexpr std::size_t kBlockBytes = std::size_t{1} << 20;
  constexpr std::size_t kMostBlocks = 256;
  const bool whole = bytes.size() <= kMostBlocks * kBlockBytes;
  for (std::size_t block = 0; block < kMostBlocks && block * kBlockBytes < bytes.size(); ++block) {
    const std::size_t start =
        whole ? block * kBlockBytes
              : (bytes.size() - kBlockBytes) * block / (kMostBlocks - 1) / 8 * 8;
    const std::string_view part = bytes.substr(start, kBlockBytes);
    visit(part);
    MappedFile::release(part);
  }
}

void add_file_to_digest(std::string_view bytes, Hasher& digest) {
  digest.add(std::uint64_t{bytes.size()});
  sample_blocks(bytes, [&](std::string_view block) { digest.add(block); });
}

}  // namespace muond
