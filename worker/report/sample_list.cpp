#include "worker/report/sample_list.h"

#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "models/data/record_places.h"

namespace muond {
namespace {

// A gRPC message takes 4 MiB.
constexpr std::int64_t kMostTextBytes = 2'000'000;

void note_once(v1::Explanation& found, const std::string& note) {
  if (std::ranges::count(found.notes(), note) == 0) found.add_notes(note);
}

}  // namespace

SampleList::SampleList(const v1::Job& job, const TokenDataset* tokens, const fs::path& tokenizer)
    : job_(job),
      tokens_(tokens),
      vocabulary_(tokens != nullptr ? Vocabulary::in_folder(tokenizer) : Vocabulary()) {}

const std::vector<fs::path>& SampleList::files_of(const std::string& key) {
  const auto [found, is_new] = files_.try_emplace(key);
  if (!is_new) return found->second;
  const auto* paths = &job_.data().train();
  for (int index = 0; const v1::Source& source : job_.data().mixture()) {
    if (key == fmt::format("data.mixture[{}].train", index++)) paths = &source.train();
  }
  try {
    found->second = list_files({key, {paths->begin(), paths->end()}});
  } catch (const Error&) {
    found->second.clear();  // The run needs only their tokens.
  }
  return found->second;
}

void SampleList::place_in_records(const Sample& sample, v1::Explanation::Sample& told) {
  const auto cached =
      std::ranges::find(job_.data().tokenized(), sample.key, &v1::Tokenized::source);
  if (cached == job_.data().tokenized().end()) return;
  const std::optional<RecordPlace> record = find_record(cached->folder(), sample.first_token);
  const std::vector<fs::path>& files = files_of(sample.key);
  if (!record || record->file >= std::ssize(files)) return;
  std::vector<std::int64_t> before(record->has_lines != 0 ? sample.first_token - record->first_token
                                                          : 0);
  if (!before.empty()) tokens_->read_source(sample.key, record->first_token, before);
  told.clear_offset();
  told.set_file(as_utf8(files[record->file].native()));
  told.set_line(record->line + std::ranges::count(vocabulary_.decode(before), '\n'));
}

v1::Explanation::Sample& SampleList::add(const Sample& sample, std::int64_t count,
                                         v1::Explanation& found) {
  v1::Explanation::Sample& told = *found.add_samples();
  told.set_source(sample.source);
  told.set_file(as_utf8(sample.file));
  if (sample.offset) told.set_offset(*sample.offset);
  if (sample.index) told.set_index(*sample.index);
  if (sample.stream) told.set_stream(static_cast<int>(*sample.stream));
  place_in_records(sample, told);
  if (!sample.tokens.empty() && !sample.tokens_are_bytes && vocabulary_.is_empty())
    note_once(found, "the run has no tokenizer.json, so tokens show as their numbers");
  std::string text =
      as_utf8(sample.text + (sample.tokens_are_bytes ? bytes_ : vocabulary_).decode(sample.tokens));
  if (const std::int64_t room = kMostTextBytes / count; std::ssize(text) > room) {
    text = as_utf8(text.substr(0, room));
    note_once(found, fmt::format("each text is cut to {} bytes", room));
  }
  told.set_text(text);
  return told;
}

}  // namespace muond
