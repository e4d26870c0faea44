#include "worker/checkpoint/checkpoint_reader.h"

#include <c10/util/accumulate.h>

#include "common/formats/checkpoint_folder.h"
#include "core/base/fail.h"
#include "core/optim/optimizer_state.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/checkpoint/upgrade.h"

namespace muond {

void verify_together(const fs::path& checkpoint, Communicator& comm) {
  agree(comm, [&] {
    const std::vector<v1::ShardFile> files = files_of(read_manifest(checkpoint));
    for (int file = comm.rank(); file < std::ssize(files); file += comm.world_size())
      verify_shard(checkpoint, files[file]);
    return "";
  });
}

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : path_(checkpoint), manifest_(read_upgraded_manifest(checkpoint)) {
  shards_.reserve(manifest_.shards_size());
  for (const v1::ShardFile& shard : manifest_.shards()) {
    for (const auto& [key, entry] : shards_.emplace_back("", checkpoint / shard.name()).entries()) {
      rows_.add(key, entry.shape, [stored = &entry](std::int64_t first, std::int64_t count) {
        return SafetensorsFile::read(*stored, first, count);
      });
    }
  }
}

void check_base(const v1::Manifest& manifest, const std::string& folder,
                const std::string& digest) {
  if (manifest.base_digest().empty() || manifest.base_digest() == digest) return;
  refuse_key("model.from",
             "the checkpoint of step {} holds only what trained, on the base model that was in {}, "
             "and {} does not have that model's weights now",
             manifest.step(), manifest.job().model().from(), folder);
}

void CheckpointReader::read_in_order_of(const std::vector<Parameter>& parameters) {
  std::map<std::string_view, ElementOrder> orders;
  for (const Parameter& parameter : parameters) orders[parameter.spec.name] = parameter.order;
  for (const SavedParameter& saved : saved_parameters(manifest_))
    rows_.reorder(saved.name, saved.order, orders[saved.name]);
}

void CheckpointReader::add_base(const std::function<RowIndex::Read(const std::string&)>& find) {
  const auto base = std::make_shared<RowIndex>();
  for (int index = 0; const SavedParameter& saved : saved_parameters(manifest_)) {
    if (!manifest_.parameters(index++).in_base()) continue;
    const std::string key = fmt::format("{}/{}/0", kMaster.name, saved.name);
    const std::array shape{c10::multiply_integers(saved.shape) / saved.cols, saved.cols};
    base->add(key, shape, find(saved.name));
    base->reorder(saved.name, {}, saved.order);
    rows_.add(key, shape, [base, name = saved.name](std::int64_t first, std::int64_t count) {
      return base->read(kMaster.name, name, first, count);
    });
  }
}

void CheckpointReader::use_average() {
  if (!manifest_.job().training().has_ema())
    fail(ErrorKind::kInvalid, "--ema needs a run with training.ema, and this one keeps no average");
  rows_.rename(kAverage.name, kMaster.name);
}

}  // namespace muond
