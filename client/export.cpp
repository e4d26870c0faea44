#include <iostream>

#include "client/incoming_folder.h"
#include "client/requests.h"
#include "client/text.h"
#include "core/base/fail.h"

namespace muond::commands {
namespace {

// `transformers` would put the adapters on the weights beside them, or on their own base.
void check_kind_of_export(const Arguments& arguments) {
  const fs::path other =
      fs::path(arguments.path) / (arguments.adapter ? "config.json" : "adapter_config.json");
  if (!fs::exists(other)) return;
  fail(ErrorKind::kRefused,
       "{} holds {}, which would be loaded with this export; choose another folder", arguments.path,
       arguments.adapter ? "a whole model" : "an adapter");
}

// An earlier export's weights, in other files than this one's, would be loaded in their place.
void remove_stale_weights(const fs::path& folder, const std::set<std::string>& written) {
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    const bool is_shard = name.starts_with("model-") && name.ends_with(".safetensors") &&
                          name.find("-of-") != std::string::npos;
    if ((is_shard || name == "model.safetensors" || name == "model.safetensors.index.json") &&
        !written.contains(name) && !written.contains("adapter_config.json"))
      fs::remove(path);
  }
}

}  // namespace

int export_model(const Arguments& arguments) {
  auto request = about<v1::ExportRunRequest>(arguments.run);
  Connection daemon;
  if (const auto step = step_of(daemon, arguments)) request.set_step(*step);
  v1::ExportOptions& options = *request.mutable_options();
  options.set_dtype(arguments.dtype);
  options.set_max_shard_bytes(arguments.max_shard_bytes);
  options.set_adapter(arguments.adapter);
  options.set_ema(arguments.ema);
  if (!arguments.base.empty()) options.set_base(checked(fs::absolute(arguments.base), "--base"));
  check_kind_of_export(arguments);
  request.set_folder(as_utf8(fs::absolute(arguments.path).native()));
  std::optional<IncomingFolder> folder;
  std::string notes;
  daemon.stream(
      &Stub::ExportRun, request,
      [&](const v1::FileChunk& chunk) {
        if (!folder) folder.emplace(arguments.path);
        if (!chunk.name().empty()) folder->append(chunk.name(), chunk.data());
        for (const std::string& note : chunk.notes()) notes += printable(note) + "\n";
      },
      [&] { folder.reset(); });
  if (folder) remove_stale_weights(arguments.path, folder->commit());
  std::cerr << notes;
  std::cout << fs::absolute(arguments.path).string() << "\n";
  return 0;
}

}  // namespace muond::commands
