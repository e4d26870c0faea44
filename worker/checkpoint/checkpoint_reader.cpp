#include "worker/checkpoint/checkpoint_reader.h"

#include <ATen/ops/empty.h>

#include "common/checkpoint_folder.h"
#include "core/base/fail.h"
#include "core/comm/agree.h"

namespace muond {

void verify_together(const fs::path& checkpoint, Communicator& comm) {
  agree(comm, [&] {
    const v1::Manifest manifest = read_manifest(checkpoint);
    for (int shard = comm.rank(); shard < manifest.shards_size(); shard += comm.world_size()) {
      verify_shard(checkpoint, manifest.shards(shard));
    }
    return "";
  });
}

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : path_(checkpoint), manifest_(read_manifest(checkpoint)) {
  shards_.reserve(manifest_.shards_size());
  for (const v1::ShardFile& shard : manifest_.shards()) {
    for (const auto& [key, entry] : shards_.emplace_back(checkpoint / shard.name()).entries()) {
      const std::size_t slash = key.rfind('/');
      ranges_[key.substr(0, slash)][std::stoll(key.substr(slash + 1)) * entry.shape.at(1)] = &entry;
    }
  }
}

at::Tensor CheckpointReader::read(std::string_view kind, const std::string& parameter,
                                  std::int64_t first, std::int64_t count) const {
  const auto lacking = [&] {
    fail(ErrorKind::kDamaged, "{} lacks part of the {} of {}", path_.string(), kind, parameter);
  };
  const auto stored = ranges_.find(fmt::format("{}/{}", kind, parameter));
  at::Tensor values = at::empty({count}, at::kFloat);
  for (std::int64_t done = 0; done < count;) {
    if (stored == ranges_.end() || stored->second.begin()->first > first + done) lacking();
    const auto& [start, entry] = *std::prev(stored->second.upper_bound(first + done));
    const std::int64_t offset = first + done - start;
    const std::int64_t part = std::min(count - done, entry->shape[0] * entry->shape[1] - offset);
    if (part <= 0) lacking();
    values.narrow(0, done, part).copy_(SafetensorsFile::read(*entry, offset, part));
    done += part;
  }
  return values;
}

}  // namespace muond
