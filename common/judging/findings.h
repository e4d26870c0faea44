#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "muond/v1/explanation.pb.h"

namespace muond {

using Finding = v1::Explanation::Finding;

// What the rules have found so far, each topic once.
class Findings {
 public:
  struct Text {
    std::string evidence;
    std::string key;
    std::string advice;
  };

  // `topic` sets findings of one cause apart.
  void add(const std::string& cause, const std::string& topic, std::int64_t step,
           const Text& text) {
    if (!topics_.emplace(cause, topic).second) return;
    Finding& finding = all_.emplace_back();
    finding.set_cause(cause);
    finding.set_step(step);
    finding.set_evidence(text.evidence);
    finding.set_key(text.key);
    finding.set_advice(text.advice);
  }

  [[nodiscard]] const std::vector<Finding>& all() const { return all_; }
  [[nodiscard]] bool has(const std::string& cause) const {
    return std::ranges::count(all_, cause, &Finding::cause) > 0;
  }

 private:
  std::set<std::pair<std::string, std::string>> topics_;
  std::vector<Finding> all_;
};

// The lower of two middle ones. There is at least one.
template <typename Numbers>
[[nodiscard]] auto median(Numbers numbers) {
  const auto middle = numbers.begin() + (std::ssize(numbers) - 1) / 2;
  std::ranges::nth_element(numbers, middle);
  return *middle;
}

}  // namespace muond
