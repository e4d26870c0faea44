#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/sharding/lane_tree.h"

namespace muond {

// A node of the lanes' tree, for some elements of a gradient.
struct Term {
  LaneRange lanes;
  at::Tensor values;
  // Whether it may be added to in place.
  bool is_own = false;
};

// Additions that wait, so that a GPU does those of many tensors in one launch.
class Additions {
 public:
  // The additions of one `turn` are independent, and come after those of all earlier turns.
  void add(std::size_t turn, at::Tensor to, at::Tensor from);
  void run();

 private:
  std::vector<std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> turns_;
};

// The nodes that one rank holds of some elements. Two halves of a node are always joined.
class PartialSums {
 public:
  // The values are valid once `additions` has run, which must be before the next call.
  void add(std::vector<Term> terms, int lanes, Additions& additions);

  // Copies what is not its own, so that it keeps no larger tensor alive.
  void detach();

  // In the order of their lanes.
  [[nodiscard]] std::vector<Term> take() { return std::exchange(terms_, {}); }

 private:
  std::vector<Term> terms_;
};

}  // namespace muond
