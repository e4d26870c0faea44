#include "models/data/conversation_file.h"

#include "core/base/fail.h"
#include "models/data/json_input.h"

namespace muond {
namespace {

struct Header {
  std::array<char, 8> magic;
  std::int64_t conversations;
  std::int64_t tokens;
  std::int64_t largest_token;
};

constexpr std::array<std::string_view, 2> kMagics{"MUONCHT1", "MUONCHT2"};
// In format 2, of an entry's count of answers.
constexpr std::uint32_t kSameRecordBit = 1U << 31;
constexpr std::int64_t kHeaderBytes = sizeof(Header);
constexpr std::int64_t kWordBytes = sizeof(std::uint32_t);
constexpr std::int64_t kWordsPerEntry = 3;

template <typename Value>
std::vector<Value> read_values(const InputFile& file, std::int64_t offset, std::int64_t count) {
  std::vector<Value> values(count);
  file.read(offset, std::span(reinterpret_cast<char*>(values.data()), count * sizeof(Value)));
  return values;
}

}  // namespace

ConversationFile::ConversationFile(const std::string& key, const fs::path& path,
                                   std::int64_t vocab_size)
    : key_(key), vocab_size_(vocab_size), file_(key, path) {
  if (file_.size() < kHeaderBytes ||
      std::ranges::count(kMagics, file_.read(0, std::ssize(kMagics[0]))) == 0)
    refuse("is no file of conversations that this version of `python -m muond tokenize` writes");
  const Header header = read_values<Header>(file_, 0, 1).front();
  conversations_ = header.conversations;
  tokens_ = header.tokens;
  if (std::min(conversations_, tokens_) < 1 || std::max(conversations_, tokens_) > file_.size())
    refuse("is cut short");
  check_token(header.largest_token);
  try {
    const std::int64_t end =
        kHeaderBytes + (tokens_ + conversations_ * kWordsPerEntry) * kWordBytes;
    parse_json_input(file_.read(end, kLargestJsonBytes)).at("sample").get_to(sample_);
  } catch (const nlohmann::json::exception&) {
    refuse("is cut short");
  }
}

void ConversationFile::refuse(const std::string& problem) const {
  refuse_key(key_, "{} {}", file_.path().string(), problem);
}

void ConversationFile::check_token(std::int64_t token) const {
  if (token < vocab_size_) return;
  refuse(fmt::format(
      "has token {}, outside model.vocab_size ({}); was it tokenized for another model?", token,
      vocab_size_));
}

std::vector<ConversationFile::Entry> ConversationFile::read_entries() const {
  using Stored = std::array<std::uint32_t, kWordsPerEntry>;
  std::vector<Entry> entries;
  entries.reserve(conversations_);
  std::int64_t first = 0;
  for (const auto [length, answers, first_answer] :
       read_values<Stored>(file_, kHeaderBytes + tokens_ * kWordBytes, conversations_)) {
    entries.push_back(
        {first, length, answers & ~kSameRecordBit, first_answer, answers >= kSameRecordBit});
    first += length;
  }
  if (first != tokens_) refuse("is damaged: its lengths do not add up to its tokens");
  return entries;
}

std::vector<std::uint32_t> ConversationFile::read(std::int64_t first, std::int64_t count) const {
  auto tokens = read_values<std::uint32_t>(file_, kHeaderBytes + first * kWordBytes, count);
  for (const std::uint32_t token : tokens) check_token(token & ~kAnswerBit);
  return tokens;
}

}  // namespace muond
