#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

// As in CUB, only thread 0 gets the result. The order of the terms is not CUB's.
template <typename T, int kThreads>
class BlockReduce {
 public:
  struct TempStorage {
    T terms[kThreads];
  };

  explicit BlockReduce(TempStorage& storage) : terms_(storage.terms) {}

  template <typename Combine>
  T Reduce(T term, Combine combine) {
    terms_[threadIdx.x] = term;
    __syncthreads();
    return threadIdx.x == 0 ? std::accumulate(terms_ + 1, terms_ + kThreads, term, combine) : NAN;
  }

 private:
  T* terms_;
};

}  // namespace cub
