#pragma once

#include <vector>

#include "muond/communicator.h"

namespace muond {

struct TransferGroup {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

// Cuts an exchange into groups that run one after the other. Group k has the kth send to each peer
// and the kth receive from each, so both ends of a transfer are in the same group, and no group has
// more than two transfers a peer. Empty transfers are left out, at both ends alike.
[[nodiscard]] std::vector<TransferGroup> in_groups(std::span<const Transfer> sends,
                                                   std::span<const Transfer> receives);

}  // namespace muond
