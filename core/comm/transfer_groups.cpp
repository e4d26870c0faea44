#include "core/comm/transfer_groups.h"

#include <map>

namespace muond {

std::vector<TransferGroup> in_groups(std::span<const Transfer> sends,
                                     std::span<const Transfer> receives) {
  std::vector<TransferGroup> groups;
  const auto deal = [&](std::span<const Transfer> transfers,
                        std::vector<Transfer> TransferGroup::* side) {
    std::map<int, std::size_t> dealt;
    for (const Transfer& transfer : transfers) {
      if (transfer.data.numel() == 0) continue;
      const std::size_t group = dealt[transfer.peer]++;
      if (group == groups.size()) groups.emplace_back();
      (groups[group].*side).push_back(transfer);
    }
  };
  deal(sends, &TransferGroup::sends);
  deal(receives, &TransferGroup::receives);
  return groups;
}

}  // namespace muond
