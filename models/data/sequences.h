#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/data/sample.h"

namespace muond {

// A source's tokens as numbered sequences of one length, for training or for validation.
class Sequences {
 public:
  // One sequence of a batch. It starts with inputs of 0 and with no targets.
  struct Row {
    std::span<std::int64_t> inputs;
    std::span<std::int64_t> targets;
    // Gets the length of each conversation, from the row's start. Running text leaves it empty.
    std::vector<std::int64_t>& lengths;
  };

  virtual ~Sequences() = default;

  [[nodiscard]] virtual std::int64_t count() const = 0;
  virtual void fill(std::int64_t sequence, const Row& row) const = 0;
  // Its conversations, or else the sequence itself.
  [[nodiscard]] virtual std::vector<Sample> samples(std::int64_t sequence) const = 0;
};

}  // namespace muond
