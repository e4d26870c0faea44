#pragma once

#include "models/data/conversation_file.h"
#include "models/data/data_spec.h"
#include "models/data/sequences.h"

namespace muond {

// Whole conversations, one or several to a sequence. One that is too long loses its end, and one
// that then has no target is left out, so every sequence has a target.
class Conversations final : public Sequences {
 public:
  struct Item {
    const ConversationFile* file;
    ConversationFile::Entry entry;
  };

  // The items' files outlive it. `key` names them in the job.
  Conversations(std::span<const Item> all, const std::string& key, const TokenDataSpec& data);

  [[nodiscard]] std::int64_t count() const override { return counts_.sequences; }
  void fill(std::int64_t sequence, const Row& row) const override;
  [[nodiscard]] std::vector<Sample> samples(std::int64_t sequence) const override;

  [[nodiscard]] const ConversationCounts& counts() const { return counts_; }

 private:
  void add(Item item, std::int64_t length);
  void pack(std::int64_t length);

  bool loss_on_all_;
  // The conversations as they were cut, in the order of their sequences, and each one's sequence.
  std::vector<Item> items_;
  std::vector<std::int64_t> sequences_;
  ConversationCounts counts_;
};

}  // namespace muond
