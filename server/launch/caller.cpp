#include "server/launch/caller.h"

#include <mutex>
#include <thread>

namespace muond {
namespace {

thread_local Caller* own_caller = nullptr;

// It guards the list, and each caller's line.
std::mutex callers_mutex;
std::vector<const Caller*> callers;

}  // namespace

Caller::Caller(std::string name, std::function<bool()> is_gone)
    : name_(std::move(name)), is_gone_(std::move(is_gone)) {
  const std::scoped_lock lock(callers_mutex);
  callers.push_back(own_caller = this);
}

Caller::~Caller() {
  const std::scoped_lock lock(callers_mutex);
  std::erase(callers, this);
  own_caller = nullptr;
}

void Caller::check() {
  if (own_caller != nullptr && own_caller->is_gone_()) throw CallerGone();
}

void Caller::sleep(std::chrono::milliseconds time) {
  check();
  std::this_thread::sleep_for(time);
}

void Caller::tell(std::string line) {
  check();
  const std::scoped_lock lock(callers_mutex);
  if (own_caller != nullptr) own_caller->line_ = std::move(line);
}

std::vector<std::string> Caller::progress(const std::string& name) {
  const std::scoped_lock lock(callers_mutex);
  std::vector<std::string> lines;
  for (const Caller* caller : callers) {
    if (!caller->line_.empty() && (name.empty() || name == caller->name_))
      lines.push_back(caller->line_);
  }
  return lines;
}

}  // namespace muond
