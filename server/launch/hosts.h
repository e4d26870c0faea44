#pragma once

#include <string>
#include <vector>

#include "server/launch/children.h"

// Where this process is: its host, and the Slurm allocation that it may be in.
namespace muond {

[[nodiscard]] std::string own_host_name();
[[nodiscard]] bool is_this_host(const std::string& name);

[[nodiscard]] bool is_in_allocation();

struct NodeShare {
  std::string name;
  int count = 0;
};

// The allocation's nodes, each with its number from a variable such as SLURM_TASKS_PER_NODE.
[[nodiscard]] std::vector<NodeShare> allocation_nodes(const char* variable, Children& children);

// Slurm's "4(x2),1" is 4, 4, 1. Empty for any other text.
[[nodiscard]] std::vector<int> expand_counts(const std::string& text);

}  // namespace muond
