#include "worker/checkpoint/checkpoint_writer.h"

#include <fcntl.h>

#include "common/checkpoint_folder.h"
#include "core/base/fail.h"
#include "core/base/hash.h"
#include "core/state/fingerprint.h"
#include "models/data/safetensors.h"

namespace muond {

CheckpointWriter::CheckpointWriter(Options options, Communicator& comm)
    : options_(std::move(options)), comm_(comm) {
  agree(comm_, [&] {
    if (comm_.rank() != 0) return "";
    make_directories(options_.folder);
    sync_directory(options_.folder.parent_path());
    for (const fs::directory_entry& entry : fs::directory_iterator(options_.folder)) {
      std::error_code ignored;
      if (entry.path().filename().native().starts_with('.')) fs::remove_all(entry.path(), ignored);
    }
    return "";
  });
}

void CheckpointWriter::begin(Snapshot snapshot) {
  TORCH_CHECK(!busy(), "one save at a time");
  snapshot_ = std::move(snapshot);
  background_ = std::async(std::launch::async, [this] { return write_shard(); });
  stage_ = Stage::kWriting;
}

std::optional<v1::Checkpoint> CheckpointWriter::advance(bool wait) {
  v1::Manifest& manifest = snapshot_.manifest;
  if (stage_ == Stage::kWriting && (wait || all_ready())) {
    for (const std::string& shard : collect())
      TORCH_CHECK(manifest.add_shards()->ParseFromString(shard));
    manifest.set_fingerprint(snapshot_.fingerprint(sum(comm_, row_hashes_)));
    background_ = std::async(std::launch::async, [this] {
      if (comm_.rank() == 0) commit();
      return std::string();
    });
    stage_ = Stage::kCommitting;
  }
  if (stage_ != Stage::kCommitting || !(wait || all_ready())) return std::nullopt;
  std::ignore = collect();
  return describe_checkpoint(options_.folder, manifest);
}

bool CheckpointWriter::all_ready() {
  const std::int64_t ready =
      background_.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? 1 : 0;
  return sum(comm_, {&ready, 1}).front() == comm_.world_size();
}

std::vector<std::string> CheckpointWriter::collect() {
  stage_ = Stage::kIdle;
  try {
    return agree(comm_, [&] { return background_.get(); });
  } catch (const Error& error) {
    // The disk may be full, and half a checkpoint would keep it so.
    std::error_code ignored;
    if (comm_.rank() == 0) fs::remove_all(staging(), ignored);
    fail(error.kind(), "saving step {} failed: {}", snapshot_.manifest.step(), error.what());
  }
}

fs::path CheckpointWriter::staging() const {
  return options_.folder /
         fmt::format(".saving-{}-{}", snapshot_.manifest.step(), options_.attempt);
}

std::string CheckpointWriter::write_shard() {
  row_hashes_ = hash_rows(snapshot_.state);
  const std::vector<StateRows> all_rows = std::move(snapshot_.state.rows);
  std::vector<NamedShape> tensors;
  tensors.reserve(all_rows.size());
  for (const StateRows& rows : all_rows) {
    // Saving such weights would let retention remove the checkpoints that are worth going back to.
    if (rows.kind == kMasterKind && !rows.values.isfinite().all().item<bool>()) {
      fail(ErrorKind::kInvalid,
           "the weights of {} are not finite; `muonctl fork` can go on from an earlier checkpoint "
           "with other settings",
           snapshot_.manifest.parameters(rows.parameter).name());
    }
    tensors.push_back(
        {fmt::format("{}:{}", snapshot_.state.key_of(rows), rows.first_row + rows.values.size(0)),
         rows.values.sizes().vec()});
  }

  v1::ShardFile shard;
  shard.set_name(fmt::format("shard-{:05}-of-{:05}.safetensors", comm_.rank(), comm_.world_size()));
  make_directories(staging());
  File file(staging() / shard.name(), O_WRONLY | O_CREAT | O_TRUNC, 0666, *options_.system);
  Hasher checksum;
  const auto write = [&](std::string_view bytes) {
    checksum.add(bytes);
    file.write(bytes);
  };
  write(safetensors_header(tensors));
  for (const StateRows& rows : all_rows) write(bytes_of(rows.values));
  file.sync();
  shard.set_bytes(file.size());
  shard.set_checksum(checksum.hex());
  return shard.SerializeAsString();
}

void CheckpointWriter::commit() const {
  const std::int64_t step = snapshot_.manifest.step();
  options_.before_commit();
  write_manifest(staging(), snapshot_.manifest, *options_.system);
  // If this step has a folder already, that checkpoint was passed over as damaged.
  if (fs::exists(checkpoint_path(options_.folder, step))) discard(step);
  rename_durably(staging(), checkpoint_path(options_.folder, step), *options_.system);

  // Checkpoints of later steps were passed over too, so they do not count toward `keep`.
  int kept = 0;
  for (const std::int64_t other : checkpoint_steps(options_.folder)) {
    if (other <= step && ++kept > options_.keep) discard(other);
  }
}

// The rename comes first, so that a crash leaves no half-removed checkpoint under its own name.
void CheckpointWriter::discard(std::int64_t step) const {
  const fs::path hidden = options_.folder / fmt::format(".removing-{}", step);
  fs::remove_all(hidden);
  rename_durably(checkpoint_path(options_.folder, step), hidden, *options_.system);
  fs::remove_all(hidden);
}

}  // namespace muond
