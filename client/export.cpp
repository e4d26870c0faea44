#include <iostream>

#include "client/incoming_folder.h"
#include "client/requests.h"
#include "client/text.h"
#include "core/base/fail.h"

namespace muond::commands {

int export_model(const Arguments& arguments) {
  auto request = about<v1::ExportRunRequest>(arguments.run);
  if (arguments.path.empty()) fail(ErrorKind::kInvalid, "the folder's name is empty");
  IncomingFolder folder(arguments.path, arguments.force);
  Connection daemon;
  if (const auto step = step_of(daemon, arguments)) request.set_step(*step);
  v1::ExportOptions& options = *request.mutable_options();
  options.set_dtype(arguments.dtype);
  options.set_max_shard_bytes(arguments.max_shard_bytes);
  options.set_adapter(arguments.adapter);
  options.set_ema(arguments.ema);
  if (!arguments.base.empty()) options.set_base(checked(fs::absolute(arguments.base), "--base"));
  request.set_folder(as_utf8(fs::absolute(arguments.path).native()));
  std::string notes;
  std::optional<PreparationLine> line(std::in_place);
  daemon.stream(
      &Stub::ExportRun, request,
      [&](const v1::FileChunk& chunk) {
        if (!chunk.name().empty()) folder.append(chunk.name(), chunk.data());
        for (const std::string& note : chunk.notes()) notes += printable(note) + "\n";
      },
      [&] { folder.restart(); });
  line.reset();
  if (const std::optional<fs::path> aside = folder.commit())
    notes += printable("the files that were in the way are now in " + aside->string()) + "\n";
  std::cerr << notes;
  std::cout << fs::absolute(arguments.path).string() << "\n";
  return 0;
}

}  // namespace muond::commands
