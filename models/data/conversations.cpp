#include "models/data/conversations.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace muond {
namespace {

// A conversation's last token is only a target.
std::int64_t inputs_of(const Conversations::Item& item) { return item.entry.length - 1; }

bool is_answer(std::uint32_t token) { return (token & ConversationFile::kAnswerBit) != 0; }

}  // namespace

Conversations::Conversations(std::span<const Item> all, const std::string& key,
                             const TokenDataSpec& data)
    : loss_on_all_(data.loss_on == "all"), counts_{.key = key} {
  for (const Item& item : all) add(item, data.sequence_length);
  if (items_.empty()) return;
  counts_.conversations = std::ssize(items_);
  counts_.sample = all.front().file->sample();
  for (auto& [text, is_target] : counts_.sample) is_target = is_target || loss_on_all_;
  sequences_.resize(items_.size());
  data.packs ? pack(data.sequence_length) : std::iota(sequences_.begin(), sequences_.end(), 0);
  counts_.sequences = sequences_.back() + 1;
  counts_.unused = 1 - static_cast<double>(counts_.tokens) /
                           static_cast<double>(counts_.sequences * data.sequence_length);
}

void Conversations::add(Item item, std::int64_t length) {
  ConversationFile::Entry& entry = item.entry;
  if (entry.length > 0) counts_.longest = std::max(counts_.longest, inputs_of(item));
  if (entry.length < 2 || (!loss_on_all_ && (entry.answers == 0 || entry.first_answer > length))) {
    ++counts_.dropped;
    return;
  }
  if (inputs_of(item) > length) {
    ++counts_.cut;
    counts_.cut_tokens += inputs_of(item) - length;
    entry.length = length + 1;
    entry.answers = std::ranges::count_if(item.file->read(entry.first + 1, length), is_answer);
  }
  counts_.tokens += inputs_of(item);
  counts_.targets += loss_on_all_ ? inputs_of(item) : entry.answers;
  items_.push_back(item);
}

// Longest first, each into the fullest sequence that has room for it.
void Conversations::pack(std::int64_t length) {
  std::ranges::stable_sort(items_, std::greater(), inputs_of);
  std::multimap<std::int64_t, std::int64_t> by_room;
  std::vector<std::pair<std::int64_t, Item>> placed;
  placed.reserve(items_.size());
  for (const Item& item : items_) {
    auto fullest = by_room.lower_bound(inputs_of(item));
    if (fullest == by_room.end()) fullest = by_room.emplace(length, std::ssize(by_room));
    auto node = by_room.extract(fullest);
    placed.emplace_back(node.mapped(), item);
    node.key() -= inputs_of(item);
    by_room.insert(std::move(node));
  }
  std::ranges::stable_sort(placed, {}, [](const auto& entry) { return entry.first; });
  for (std::size_t index = 0; index < placed.size(); ++index)
    std::tie(sequences_[index], items_[index]) = placed[index];
}

void Conversations::fill(std::int64_t sequence, const Row& row) const {
  std::int64_t place = 0;
  for (const std::int64_t& member : std::ranges::equal_range(sequences_, sequence)) {
    const Item& item = items_[&member - sequences_.data()];
    const std::vector<std::uint32_t> tokens = item.file->read(item.entry.first, item.entry.length);
    for (std::size_t next = 1; next < tokens.size(); ++next, ++place) {
      row.inputs[place] = tokens[next - 1] & ~ConversationFile::kAnswerBit;
      if (loss_on_all_ || is_answer(tokens[next]))
        row.targets[place] = tokens[next] & ~ConversationFile::kAnswerBit;
    }
    row.lengths.push_back(inputs_of(item));
  }
}

std::vector<Sample> Conversations::samples(std::int64_t sequence) const {
  std::vector<Sample> found;
  for (const std::int64_t& member : std::ranges::equal_range(sequences_, sequence)) {
    const auto& [file, entry] = items_[&member - sequences_.data()];
    Sample& sample = found.emplace_back(
        Sample{.file = file->path(), .offset = entry.first, .first_token = entry.first});
    for (const std::uint32_t token : file->read(entry.first, entry.length))
      sample.tokens.push_back(token & ~ConversationFile::kAnswerBit);
  }
  return found;
}

}  // namespace muond
