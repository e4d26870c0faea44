#include "core/sharding/partial_sums.h"

#include <ATen/ops/_foreach_add.h>

#include <algorithm>

namespace muond {

void Additions::add(std::size_t turn, at::Tensor to, at::Tensor from) {
  turns_.resize(std::max(turns_.size(), turn + 1));
  turns_[turn].first.push_back(std::move(to));
  turns_[turn].second.push_back(std::move(from));
}

void Additions::run() {
  for (const auto& [to, from] : std::exchange(turns_, {})) at::_foreach_add_(to, from);
}

// A sum of two numbers does not depend on their order, so either half may take the result.
void PartialSums::add(std::vector<Term> terms, int lanes, Additions& additions) {
  std::ranges::move(take(), std::back_inserter(terms));
  std::ranges::sort(terms, {}, [](const Term& term) { return term.lanes.first; });
  std::size_t turn = 0;
  for (Term& right : terms) {
    for (; !terms_.empty() && are_halves(terms_.back().lanes, right.lanes, lanes);
         terms_.pop_back()) {
      Term& left = terms_.back();
      if (left.is_own) std::swap(left.values, right.values);
      if (left.is_own || right.is_own) {
        additions.add(turn++, right.values, left.values);
      } else {
        right.values = right.values.add(left.values);
      }
      right.lanes.first = left.lanes.first;
      right.is_own = true;
    }
    terms_.push_back(std::move(right));
  }
}

void PartialSums::detach() {
  for (Term& term : terms_) {
    if (!std::exchange(term.is_own, true)) term.values = term.values.clone();
  }
}

}  // namespace muond
