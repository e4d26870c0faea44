#include "worker/checkpoint/checkpoint_reader.h"

#include "common/checkpoint_folder.h"

namespace muond {

void verify_together(const fs::path& checkpoint, Communicator& comm) {
  agree(comm, [&] {
    const v1::Manifest manifest = read_manifest(checkpoint);
    for (int shard = comm.rank(); shard < manifest.shards_size(); shard += comm.world_size()) {
      verify_shard(checkpoint, manifest.shards(shard));
    }
    if (comm.rank() == 0 && manifest.has_buffers()) verify_shard(checkpoint, manifest.buffers());
    return "";
  });
}

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : path_(checkpoint), manifest_(read_manifest(checkpoint)) {
  shards_.reserve(manifest_.shards_size());
  for (const v1::ShardFile& shard : manifest_.shards()) {
    for (const auto& [key, entry] : shards_.emplace_back("", checkpoint / shard.name()).entries()) {
      rows_.add(key, entry.shape, [stored = &entry](std::int64_t first, std::int64_t count) {
        return SafetensorsFile::read(*stored, first, count);
      });
    }
  }
}

}  // namespace muond
