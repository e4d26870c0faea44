#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <string>
#include <vector>

namespace muond {

// Thrown in work that nobody waits for any more.
struct CallerGone : std::exception {};

// Whoever waits for the work of this thread, for as long as the object lives. Without one, the
// static functions that speak of the caller do nothing.
class Caller {
 public:
  // `name` is the one that the client gave itself, or empty.
  Caller(std::string name, std::function<bool()> is_gone);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  // Throws CallerGone. Long work calls this between its steps.
  static void check();
  // The same, for work that waits on something.
  static void sleep(std::chrono::milliseconds time);
  // The same, and says what is being done for the caller.
  static void tell(std::string line);

  // What is being done for each caller of that name, or without one, for all. Thread-safe.
  [[nodiscard]] static std::vector<std::string> progress(const std::string& name);

 private:
  std::string name_;
  std::function<bool()> is_gone_;
  std::string line_;
};

}  // namespace muond
