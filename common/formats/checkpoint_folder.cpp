#include "common/formats/checkpoint_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>

#include "common/formats/json.h"
#include "common/formats/upgrade.h"
#include "core/base/fail.h"
#include "core/base/hash.h"

namespace muond {
namespace {

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kManifestName = "manifest.json";
constexpr std::string_view kBlankChecksum = "00000000000000000000000000000000";
constexpr std::int64_t kReadBytes = std::int64_t{4} << 20;

// A checkpoint is committed whole, so a file that is absent from it proves damage. A file that
// cannot be reached proves nothing.
template <typename Read>
auto read_or_condemn(const fs::path& path, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kAbsent) throw;
    fail(ErrorKind::kDamaged, "{} is missing", path.string());
  }
}

void compare_shard(const fs::path& path, const v1::ShardFile& shard) {
  const File file(path, O_RDONLY);
  if (file.size() != shard.bytes()) {
    fail(ErrorKind::kDamaged, "{} has {} bytes, not the {} that were written", path.string(),
         file.size(), shard.bytes());
  }
  Hasher hasher;
  for (std::int64_t offset = 0; offset < shard.bytes(); offset += kReadBytes) {
    hasher.add(file.read_at(offset, std::min(kReadBytes, shard.bytes() - offset)));
  }
  if (hasher.hex() != shard.checksum()) {
    fail(ErrorKind::kDamaged, "{} does not match its checksum", path.string());
  }
}

}  // namespace

fs::path checkpoint_path(const fs::path& checkpoints, std::int64_t step) {
  return checkpoints / fmt::format("{}{:08}", kStepPrefix, step);
}

std::vector<std::int64_t> checkpoint_steps(const fs::path& checkpoints) {
  std::vector<std::int64_t> steps;
  if (!fs::exists(checkpoints)) return steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoints)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kStepPrefix)) continue;
    std::int64_t step = 0;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (entry.path() == checkpoint_path(checkpoints, step)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

v1::Checkpoint describe_checkpoint(const fs::path& checkpoints, const v1::Manifest& manifest) {
  v1::Checkpoint checkpoint;
  checkpoint.set_step(manifest.step());
  checkpoint.set_path(checkpoint_path(checkpoints, manifest.step()));
  checkpoint.set_fingerprint(manifest.fingerprint());
  return checkpoint;
}

void write_manifest(const fs::path& checkpoint, v1::Manifest manifest, FileSystem& system) {
  manifest.set_format_version(kCheckpointFormatVersion);
  manifest.set_checksum(std::string(kBlankChecksum));
  std::string text = to_json(manifest, 1) + "\n";
  text.replace(text.find(kBlankChecksum), kBlankChecksum.size(), Hasher().add(text).hex());
  replace_file(checkpoint / kManifestName, text, 0666, system);
}

v1::Manifest read_manifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifestName;
  std::string text = read_or_condemn(path, [&] { return read_file(path); });
  v1::Manifest manifest;
  from_json(text, path.native(), manifest);
  // This is checked before the checksum, which a later format may compute differently.
  if (manifest.format_version() > kCheckpointFormatVersion) {
    fail(ErrorKind::kRefused,
         "{} has checkpoint format {}, newer than the format {} that this muond knows; upgrade "
         "muond to open it",
         path.string(), manifest.format_version(), kCheckpointFormatVersion);
  }
  const std::size_t at = text.find(manifest.checksum());
  if (at != std::string::npos) text.replace(at, kBlankChecksum.size(), kBlankChecksum);
  if (Hasher().add(text).hex() != manifest.checksum()) {
    fail(ErrorKind::kDamaged, "{} does not match its checksum", path.string());
  }
  upgrade(manifest);
  return manifest;
}

std::vector<v1::ShardFile> files_of(const v1::Manifest& manifest) {
  std::vector<v1::ShardFile> files(manifest.shards().begin(), manifest.shards().end());
  if (manifest.has_buffers()) files.push_back(manifest.buffers());
  if (manifest.has_streams()) files.push_back(manifest.streams());
  return files;
}

void verify_shard(const fs::path& checkpoint, const v1::ShardFile& shard) {
  const fs::path path = checkpoint / shard.name();
  read_or_condemn(path, [&] { compare_shard(path, shard); });
}

v1::Manifest verify_checkpoint(const fs::path& checkpoint) {
  v1::Manifest manifest = read_manifest(checkpoint);
  for (const v1::ShardFile& file : files_of(manifest)) verify_shard(checkpoint, file);
  return manifest;
}

}  // namespace muond
