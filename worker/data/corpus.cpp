#include "worker/data/corpus.h"

#include <glob.h>

#include <algorithm>

#include "common/fail.h"

namespace muond {
namespace {

std::vector<fs::path> matches_of(const std::string& pattern) {
  if (fs::exists(pattern)) return {pattern};
  glob_t found{};
  ::glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  return paths;
}

// Hidden files, such as an editor's or a version control system's, are no part of a folder's text.
void add_files(const fs::path& path, std::vector<fs::path>& files) {
  if (!fs::is_directory(path)) {
    files.push_back(path);
    return;
  }
  for (auto entry = fs::recursive_directory_iterator(path); entry != end(entry); ++entry) {
    if (entry->path().filename().native().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
}

MappedFile map_text(const std::string& key, const fs::path& path, std::int64_t vocab_size) {
  if (!fs::is_regular_file(path))
    fail(ErrorKind::kInvalid, "{}: {} is not a regular file", key, path.string());
  for (const char* extension :
       {".bin", ".idx", ".npy", ".gz", ".zst", ".parquet", ".safetensors"}) {
    if (path.extension() != extension) continue;
    fail(ErrorKind::kInvalid, "{}: {} is not text, going by its name; give plain text files", key,
         path.string());
  }
  MappedFile file(path);
  const std::string_view bytes = file.bytes();
  if (bytes.empty()) fail(ErrorKind::kInvalid, "{}: {} is empty", key, path.string());
  if (vocab_size >= 256) return file;
  const auto* const outside =
      std::ranges::find_if(bytes, [&](unsigned char byte) { return byte >= vocab_size; });
  if (outside != bytes.end()) {
    fail(ErrorKind::kInvalid,
         "{}: byte {} at position {} of {} is outside model.vocab_size ({}); text needs 256", key,
         static_cast<unsigned char>(*outside), outside - bytes.begin(), path.string(), vocab_size);
  }
  return file;
}

}  // namespace

Corpus::Corpus(const std::string& key, const std::vector<std::string>& sources,
               std::int64_t vocab_size) {
  for (const std::string& source : sources) {
    std::vector<fs::path> paths;
    for (const fs::path& match : matches_of(source)) add_files(match, paths);
    if (paths.empty()) fail(ErrorKind::kInvalid, "{}: there is no file at {}", key, source);
    std::ranges::sort(paths);
    for (const fs::path& path : paths) {
      files_.push_back(map_text(key, path, vocab_size));
      ends_.push_back(size() + std::ssize(files_.back().bytes()));
    }
  }
}

void Corpus::read(std::int64_t first, std::span<std::int64_t> tokens) const {
  for (auto file = std::ranges::upper_bound(ends_, first) - ends_.begin(); !tokens.empty();
       ++file) {
    const std::string_view whole = files_.at(file).bytes();
    const std::string_view part = whole.substr(whole.size() - (ends_[file] - first), tokens.size());
    std::ranges::transform(part, tokens.begin(), [](unsigned char byte) { return byte; });
    tokens = tokens.subspan(part.size());
    first += std::ssize(part);
  }
}

void Corpus::add_to_digest(Hasher& digest) const {
  for (const MappedFile& file : files_) add_file_to_digest(file.bytes(), digest);
}

void add_file_to_digest(std::string_view bytes, Hasher& digest) {
  constexpr std::size_t kBlockBytes = std::size_t{1} << 20;
  constexpr std::size_t kBlocks = 256;
  digest.add(std::uint64_t{bytes.size()});
  if (bytes.size() <= kBlocks * kBlockBytes) {
    digest.add(bytes);
    return;
  }
  for (std::size_t block = 0; block < kBlocks; ++block) {
    digest.add(bytes.substr((bytes.size() - kBlockBytes) * block / (kBlocks - 1), kBlockBytes));
  }
}

}  // namespace muond
