#include <iostream>

#include "client/incoming_folder.h"
#include "client/requests.h"
#include "client/text.h"
#include "common/formats/tokenizer_files.h"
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

// An earlier export's files that this one lacks would be loaded in the place of this one's.
void remove_stale_files(const fs::path& folder, const std::set<std::string>& written) {
  const bool has_model = !written.contains("adapter_config.json");
  const bool has_tokenizer =
      written.contains("tokenizer.json") || written.contains("tokenizer_config.json");
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    const bool is_weights = name == "model.safetensors" || name == "model.safetensors.index.json" ||
                            (name.starts_with("model-") && name.ends_with(".safetensors") &&
                             name.find("-of-") != std::string::npos);
    const bool is_for_text =
        std::ranges::count(kTokenizerFiles, name) > 0 || name == "generation_config.json";
    if (!written.contains(name) && ((is_weights && has_model) || (is_for_text && has_tokenizer)))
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
  if (folder) remove_stale_files(arguments.path, folder->commit());
  std::cerr << notes;
  std::cout << fs::absolute(arguments.path).string() << "\n";
  return 0;
}

}  // namespace muond::commands
