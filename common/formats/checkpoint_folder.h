#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "muond/v1/checkpoint.pb.h"

// The parts of the checkpoint format that need no tensors: names, manifests and checksums. A file
// that cannot be read just now gives kUnreachable, never kDamaged.
namespace muond {

inline constexpr int kCheckpointFormatVersion = 3;

[[nodiscard]] fs::path checkpoint_path(const fs::path& checkpoints, std::int64_t step);

// The steps that have a folder, newest first. Their checkpoints may still be damaged.
[[nodiscard]] std::vector<std::int64_t> checkpoint_steps(const fs::path& checkpoints);

[[nodiscard]] v1::Checkpoint describe_checkpoint(const fs::path& checkpoints,
                                                 const v1::Manifest& manifest);

// Fills in the version and the checksum, and writes durably.
void write_manifest(const fs::path& checkpoint, v1::Manifest manifest, FileSystem& system);

// Throws kDamaged if it is missing or altered, and kRefused if its format is a later one.
[[nodiscard]] v1::Manifest read_manifest(const fs::path& checkpoint);

// All but the manifest itself.
[[nodiscard]] std::vector<v1::ShardFile> files_of(const v1::Manifest& manifest);

// Reads a whole shard. Throws kDamaged if it is missing, short or altered.
void verify_shard(const fs::path& checkpoint, const v1::ShardFile& shard);

// `read_manifest`, and `verify_shard` for each shard.
v1::Manifest verify_checkpoint(const fs::path& checkpoint);

}  // namespace muond
