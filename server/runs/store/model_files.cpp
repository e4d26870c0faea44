#include "server/runs/store/model_files.h"

#include <functional>
#include <span>

#include "common/formats/model_kind.h"
#include "common/formats/tokenizer_files.h"
#include "server/launch/caller.h"

namespace muond {
namespace {

void copy_those_present(const fs::path& from, std::span<const char* const> names,
                        const fs::path& to) {
  for (const char* name : names) {
    if (!from.empty() && fs::exists(from / name)) copy_durably(from / name, to / name);
  }
}

void write_tokenizer(const v1::Job& job, const RunFolder* earlier, const fs::path& to) {
  for (const v1::Tokenized& source : job.data().tokenized()) {
    const fs::path as_loaded = fs::path(source.folder()) / ".tokenizer";
    if (fs::exists(as_loaded)) return copy_durably(as_loaded, to);
  }
  if (earlier != nullptr && fs::exists(earlier->tokenizer()))
    return copy_durably(earlier->tokenizer(), to, /*links=*/true);

  fs::path source = job.data().has_tokenizer() ? job.data().tokenizer() : job.model().from();
  if (fs::is_regular_file(source)) {
    copy_durably(source, to / "tokenizer.json");
    source = source.filename() == "tokenizer.json" ? source.parent_path() : "";
  }
  copy_those_present(source, kTokenizerFiles, to);
  if (earlier != nullptr && fs::exists(earlier->chat_template()))
    copy_durably(earlier->chat_template(), to / "chat_template.jinja");
}

// The folder appears whole, and not at all if it would be empty.
void make_once(const fs::path& folder, const std::function<void(const fs::path&)>& fill) {
  if (fs::exists(folder)) return;
  const fs::path partial = folder.string() + ".new";
  fs::remove_all(partial);
  make_directories(partial);
  fill(partial);
  if (fs::is_empty(partial)) {
    fs::remove(partial);
    return;
  }
  sync_directory(partial);
  rename_durably(partial, folder);
}

}  // namespace

void copy_durably(const fs::path& from, const fs::path& to, bool links) {
  Caller::check();
  if (fs::is_directory(from)) {
    make_directories(to);
    for (const fs::path& entry : fs::directory_iterator(from))
      copy_durably(entry, to / entry.filename(), links);
    return sync_directory(to);
  }
  fs::remove(to);
  std::error_code cannot_link;
  if (links) fs::create_hard_link(fs::canonical(from), to, cannot_link);
  if (!links || cannot_link) copy_file_durably(from, to);
}

void keep_model_files(const v1::Job& job, const RunFolder& folder, const RunFolder* earlier) {
  if (!kind_of(job.model()).is_language_model) return;
  if (job.data().has_tokenizer() || job.model().has_from())
    make_once(folder.tokenizer(), std::bind_front(write_tokenizer, job, earlier));
  if (!job.model().has_from()) return;
  make_once(folder.model_configs(), [&](const fs::path& to) {
    if (earlier != nullptr && fs::exists(earlier->model_configs()))
      return copy_durably(earlier->model_configs(), to, /*links=*/true);
    copy_those_present(job.model().from(), kModelConfigFiles, to);
  });
}

}  // namespace muond
