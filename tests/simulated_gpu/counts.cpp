#include "tests/simulated_gpu/counts.h"

#include <ATen/record_function.h>

#include <array>
#include <fstream>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <vector>

namespace simulated_gpu {
namespace {

// In the order of Counted.
constexpr std::array kKinds{"operators", "copies", "draining_waits", "nccl_groups", "flops"};

// The scopes are the process's and not a thread's, since autograd works on a thread of its own.
struct Tally {
  const char* file = std::getenv("SIMULATED_GPU_COUNTS");
  std::mutex mutex;
  std::vector<std::string> scopes{"between phases"};
  bool is_in_a_step = false;
  std::map<std::string, std::map<std::string, std::map<std::string, std::int64_t>>> amounts;
};

Tally& tally() {
  static auto* const only = new Tally;
  return *only;
}

std::unique_ptr<at::ObserverContext> enter_scope(const at::RecordFunction& scope) {
  Tally& all = tally();
  const std::scoped_lock lock(all.mutex);
  if (all.scopes.emplace_back(scope.name()) != "forward_backward") return nullptr;
  if (std::exchange(all.is_in_a_step, true))
    std::ofstream(all.file, std::ios::app) << nlohmann::json(all.amounts).dump() + "\n";
  all.amounts.clear();
  return nullptr;
}

void leave_scope(const at::RecordFunction& /*scope*/, at::ObserverContext* /*context*/) {
  const std::scoped_lock lock(tally().mutex);
  tally().scopes.pop_back();
}

}  // namespace

void count(Counted kind, const std::string& name, std::int64_t amount) {
  Tally& all = tally();
  if (all.file == nullptr) return;
  const std::scoped_lock lock(all.mutex);
  all.amounts[all.scopes.back()][kKinds.at(static_cast<std::size_t>(kind))][name] += amount;
}

void start_counting() {
  if (tally().file == nullptr) return;
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter_scope, leave_scope).scopes({at::RecordScope::USER_SCOPE}));
}

}  // namespace simulated_gpu
