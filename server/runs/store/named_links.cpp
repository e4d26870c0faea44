#include "server/runs/store/named_links.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/formats/run_folder.h"
#include "common/formats/text_file.h"

namespace muond {
namespace {

fs::path link_of(const DaemonHome& home, const v1::Run& run) {
  // A file's name has 255 bytes, and a character that is cut grows to three.
  std::string name = as_utf8(run.name().substr(0, 200));
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c == '/'; }, '_');
  return home.root() / "tensorboard" / fmt::format("{} {}", name, run.id());
}

}  // namespace

void add_named_link(const DaemonHome& home, const v1::Run& run) {
  const fs::path link = link_of(home, run);
  std::error_code error;
  fs::create_directory(link.parent_path(), error);
  fs::create_directory_symlink(RunFolder(fs::path("../runs") / run.id()).tensorboard(), link,
                               error);
  if (error && error != std::errc::file_exists)
    spdlog::warn("run {}: cannot make its link for TensorBoard: {}", run.id(), error.message());
}

void remove_named_link(const DaemonHome& home, const v1::Run& run) {
  std::error_code ignored;
  fs::remove(link_of(home, run), ignored);
}

}  // namespace muond
