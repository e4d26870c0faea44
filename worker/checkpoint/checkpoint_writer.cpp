#include "worker/checkpoint/checkpoint_writer.h"

#include <fcntl.h>

#include <iostream>

#include "common/formats/checkpoint_folder.h"
#include "core/base/fail.h"
#include "core/base/hash.h"
#include "core/state/fingerprint.h"
#include "models/data/patience.h"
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
  std::vector<StateRows> all_rows = std::move(snapshot_.state.rows);
  std::erase_if(all_rows, [&](const StateRows& rows) {
    return snapshot_.manifest.parameters(rows.parameter).in_base();
  });
  std::vector<NamedShape> tensors;
  tensors.reserve(all_rows.size());
  for (const StateRows& rows : all_rows) {
    // Saving such weights would let retention remove the checkpoints that are worth going back to.
    if (rows.kind == kMaster.name && !rows.values.isfinite().all().item<bool>()) {
      fail(ErrorKind::kInvalid,
           "the weights of {} are not finite; `muonctl fork` can go on from an earlier checkpoint "
           "with other settings",
           snapshot_.manifest.parameters(rows.parameter).name());
    }
    tensors.push_back(
        {fmt::format("{}:{}", snapshot_.state.key_of(rows), rows.first_row + rows.values.size(0)),
         rows.values.sizes().vec()});
  }

  const std::string name =
      fmt::format("shard-{:05}-of-{:05}.safetensors", comm_.rank(), comm_.world_size());
  const auto produce = [&](const Write& write) {
    write(safetensors_header(tensors));
    for (const StateRows& rows : all_rows) write(bytes_of(rows.values));
  };
  return write_file(name, produce).SerializeAsString();
}

v1::ShardFile CheckpointWriter::write_file(const std::string& name,
                                           const std::function<void(const Write&)>& produce) const {
  v1::ShardFile written;
  written.set_name(name);
  patiently([&] {
    make_directories(staging());
    File file(staging() / name, O_WRONLY | O_CREAT | O_TRUNC, 0666, *options_.system);
    Hasher checksum;
    produce([&](std::string_view bytes) {
      checksum.add(bytes);
      file.write(bytes);
    });
    file.sync();
    written.set_bytes(file.size());
    written.set_checksum(checksum.hex());
  });
  return written;
}

void CheckpointWriter::commit() const {
  v1::Manifest manifest = snapshot_.manifest;
  options_.before_commit();
  if (const InputFile* buffers = options_.buffers) {
    *manifest.mutable_buffers() = write_file("buffers.safetensors", [&](const Write& write) {
      constexpr std::int64_t kChunkBytes = 1 << 20;
      for (std::int64_t offset = 0; offset < buffers->size(); offset += kChunkBytes)
        write(buffers->read(offset, kChunkBytes));
    });
  } else if (!snapshot_.buffers.empty()) {
    *manifest.mutable_buffers() =
        write_file("buffers.safetensors", [&](const Write& write) { write(snapshot_.buffers); });
  }
  if (!snapshot_.streams.empty()) {
    *manifest.mutable_streams() =
        write_file("streams.pickle", [&](const Write& write) { write(snapshot_.streams); });
  }
  patiently([&] { write_manifest(staging(), manifest, *options_.system); });
  const fs::path place = checkpoint_path(options_.folder, manifest.step());
  patiently([&] {
    // An earlier try may have got as far as the rename.
    if (!fs::exists(staging()) && fs::exists(place))
      return sync_directory(options_.folder, *options_.system);
    // A rank of an earlier attempt may have saved this step since this one started.
    if (fs::exists(place)) discard(manifest.step());
    rename_durably(staging(), place, *options_.system);
  });
  tidy_up();
}

void CheckpointWriter::tidy_up() const {
  const std::int64_t step = snapshot_.manifest.step();
  try {
    const std::set<std::int64_t> spared = options_.spared();
    int kept = 0;
    for (const std::int64_t other : checkpoint_steps(options_.folder)) {
      const bool is_spared =
          spared.contains(other) || (options_.keep_every > 0 && other % options_.keep_every == 0);
      if (other <= step && ++kept > options_.keep && !is_spared) discard(other);
    }
    options_.after_commit(step);
  } catch (const std::runtime_error& error) {
    // The checkpoint is safe, and the next one tries again.
    std::cerr << fmt::format("warning: after saving step {}: {}\n", step, error.what());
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
