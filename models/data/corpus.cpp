#include "models/data/corpus.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/base/fail.h"
#include "core/base/glob.h"

namespace muond {
namespace {

// Hidden files, such as an editor's, are no part of a folder's text, and nor is what describes a
// dataset. python/muond/_tokenize/records.py passes over the same, and a test holds the two equal.
bool is_passed_over(const std::string& name, bool reads_notes) {
  constexpr std::array kNotes{"README.md", "dataset_info.json", "dataset_infos.json"};
  return name.starts_with('.') || (!reads_notes && std::ranges::count(kNotes, name) > 0);
}

void add_files(const fs::path& path, bool reads_notes, std::vector<fs::path>& files) {
  if (!fs::is_directory(path)) {
    files.push_back(path);
    return;
  }
  for (auto entry = fs::recursive_directory_iterator(path); entry != end(entry); ++entry) {
    if (is_passed_over(entry->path().filename(), reads_notes)) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
}

}  // namespace

std::vector<fs::path> list_files(const TokenFiles& files) {
  std::vector<fs::path> all;
  for (const std::string& source : files.paths) {
    std::vector<fs::path> paths;
    for (const fs::path& match : matches_of(source))
      add_files(match, files.reads_dataset_notes, paths);
    // Either file of a Megatron pair names the pair, and so does the prefix that they share.
    if (paths.empty() && fs::exists(source + ".idx")) paths.emplace_back(source + ".idx");
    for (fs::path& path : paths) {
      if (path.extension() == ".idx") path.replace_extension(".bin");
      // datatrove's .ds.index, .ds.metadata and .ds.loss tell of their .ds file.
      if (path.stem().extension() == ".ds" && fs::exists(fs::path(path).replace_extension()))
        path.replace_extension();
    }
    if (paths.empty()) refuse_key(files.key, "there is no file at {}", source);
    std::ranges::copy(std::set(paths.begin(), paths.end()), std::back_inserter(all));
  }
  return all;
}

Corpus::Corpus(const std::string& key, const std::vector<fs::path>& paths,
               const TokenDataSpec& data) {
  for (const fs::path& path : paths) {
    files_.emplace_back(key, path, data.format, data.vocab_size);
    ends_.push_back(size() + files_.back().size());
    if (files_.back().is_text() == files_.front().is_text()) continue;
    refuse_key(key,
               "of {} and {}, one is text and the other tokens; name the files that you mean, as "
               "in train*.bin",
               files_.front().path().string(), path.string());
  }
}

std::pair<const TokenFile&, std::int64_t> Corpus::locate(std::int64_t token) const {
  const auto file = std::ranges::upper_bound(ends_, token) - ends_.begin();
  return {files_.at(file), files_[file].size() - (ends_[file] - token)};
}

void Corpus::read(std::int64_t first, std::span<std::int64_t> tokens) const {
  while (!tokens.empty()) {
    const auto [file, offset] = locate(first);
    const std::int64_t count = std::min<std::int64_t>(file.size() - offset, std::ssize(tokens));
    file.read(offset, tokens.first(count));
    tokens = tokens.subspan(count);
    first += count;
  }
}

void Corpus::add_to_digest(Hasher& digest) const {
  for (const TokenFile& file : files_) file.add_to_digest(digest);
}

}  // namespace muond
