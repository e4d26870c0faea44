#include "worker/checkpoint/upgrade.h"

#include "common/formats/checkpoint_folder.h"
#include "common/formats/json.h"
#include "core/optim/matrices.h"
#include "models/workloads.h"
#include "worker/checkpoint/snapshot.h"

namespace muond {

v1::Manifest read_upgraded_manifest(const fs::path& checkpoint) {
  v1::Manifest manifest = read_manifest(checkpoint);
  if (manifest.format_version() >= 3 || manifest.model_config().empty()) return manifest;
  for (const ParameterSpec& spec :
       reordered_in_format_2(to_json(manifest.job()), manifest.model_config())) {
    for (v1::SavedParameter& saved : *manifest.mutable_parameters()) {
      if (saved.name() != spec.name) continue;
      saved.mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
      write_order(described_order(spec), saved);
    }
  }
  return manifest;
}

}  // namespace muond
