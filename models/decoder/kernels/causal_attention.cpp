#include "models/decoder/kernels/causal_attention.h"

#include <ATen/Version.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "models/decoder/kernels/scalar_maths.h"

// Logits are held as [keys, queries], so that a vector runs along the queries. The softmax then
// needs no sum across a vector, and the keys and values need no transposing.
namespace muond::ops {
namespace {

constexpr std::int64_t kQueries = 64;
// With kQueries, a block of logits that fits the first-level cache.
constexpr std::int64_t kKeys = 64;
constexpr std::int64_t kTileRows = 4;
constexpr std::int64_t kWidestVector = 16;

using PerQuery = std::array<float, kQueries>;

// A matrix of zeros, with rows that start on a cache line.
class Matrix {
 public:
  Matrix(std::int64_t rows, std::int64_t cols)
      : rows_(rows),
        cols_(cols),
        memory_(c10::GetCPUAllocator()->allocate(rows * cols * sizeof(float))) {
    clear();
  }

  float* operator[](std::int64_t row) const {
    return static_cast<float*>(memory_.get()) + row * cols_;
  }
  void clear() const { std::fill_n((*this)[0], rows_ * cols_, 0); }

 private:
  std::int64_t rows_;
  std::int64_t cols_;
  c10::DataPtr memory_;
};

// out[rows, cols] = left[rows, depth] right[depth, cols], where `out` and `right` are contiguous.
struct Matmul {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t depth;
  const float* left;
  std::int64_t left_row_stride;
  std::int64_t left_depth_stride;
  const float* right;
  float* out;
  bool adds;
};

// GCC 12 loses a vector's size if that depends on a template's argument.
template <int Lanes>
struct VectorOf;
template <>
struct VectorOf<8> {
  using Type __attribute__((vector_size(32), may_alias)) = float;
};
template <>
struct VectorOf<16> {
  using Type __attribute__((vector_size(64), may_alias)) = float;
};

// `Lanes` floats make a vector, and a tile's row has up to `Vectors` of them.
template <int Lanes, int Vectors>
struct Tiles {
  using Vector = typename VectorOf<Lanes>::Type;

  static void multiply_tile(const Matmul p, std::int64_t top, std::int64_t col) {
    Vector sums[kTileRows][Vectors] = {};
    const float* left = p.left + top * p.left_row_stride;
    const float* right = p.right + col;
    for (std::int64_t k = 0; k < p.depth; ++k, left += p.left_depth_stride, right += p.cols) {
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          sums[i][v] += left[i * p.left_row_stride] * reinterpret_cast<const Vector*>(right)[v];
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kTileRows; ++i) {
      auto* out = reinterpret_cast<Vector*>(p.out + (top + i) * p.cols + col);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) out[v] = p.adds ? out[v] + sums[i][v] : sums[i][v];
    }
  }

  static void multiply(const Matmul& p, std::int64_t col = 0) {
    constexpr std::int64_t kStrip = std::int64_t{Lanes} * Vectors;
    for (; col + kStrip <= p.cols; col += kStrip) {
      for (std::int64_t top = 0; top < p.rows; top += kTileRows) multiply_tile(p, top, col);
    }
    if constexpr (Vectors > 1) Tiles<Lanes, Vectors / 2>::multiply(p, col);
  }
};

constexpr std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

template <typename T, typename Tiling>
class Head {
 public:
  explicit Head(const CausalAttention<T>& head)
      : head_(head),
        width_(round_up(head.width, kWidestVector)),
        length_(round_up(head.length, kKeys)),
        scale_(1 / std::sqrt(static_cast<float>(head.width))),
        keys_(length_, width_),
        values_(length_, width_),
        queries_(kQueries, width_),
        queries_across_(width_, kQueries),
        weights_(kKeys, kQueries),
        result_across_(width_, kQueries) {
    load(head.keys, head.key_stride, head.length, 1, keys_);
    load(head.values, head.key_stride, head.length, 1, values_);
  }

  void forward() {
    for_each_block([&](std::int64_t at, std::int64_t top, std::int64_t count, float* log_sums) {
      PerQuery largest;
      largest.fill(-INFINITY);
      PerQuery sums{};
      for (std::int64_t first = 0; first <= top; first += kKeys) {
        form_logits(first, top);
        add_to_softmax(largest, sums);
        add_across(values_, first, weights_);
      }
      float& peak = head_.largest_logits[(log_sums - head_.log_sums) / head_.length];
      for (std::int64_t q = 0; q < count; ++q) {
        peak = std::max(peak, largest[q]);
        log_sums[q] = largest[q] + std::log(sums[q]);
        sums[q] = 1 / sums[q];
      }
      store_result(head_.output + at, count, sums);
    });
  }

  void backward(const typename CausalAttention<T>::Gradients& gradients) {
    const Matrix key_gradients(length_, width_);
    const Matrix value_gradients(length_, width_);
    const Matrix upstream(kQueries, width_);
    const Matrix upstream_across(width_, kQueries);
    const Matrix slopes(kKeys, kQueries);
    for_each_block([&](std::int64_t at, std::int64_t top, std::int64_t count, float* saved_sums) {
      load_block(gradients.output + at, count, 1, upstream, upstream_across);
      PerQuery log_sums{};
      std::copy_n(saved_sums, count, log_sums.begin());
      const PerQuery means = dots(upstream, head_.output + at, count);
      for (std::int64_t first = 0; first <= top; first += kKeys) {
        form_logits(first, top);
        against_queries(values_, first, upstream_across, slopes);
        for (std::int64_t key = 0; key < kKeys; ++key) {
          float* weights = weights_[key];
          float* line = slopes[key];
#pragma omp simd
          for (std::int64_t q = 0; q < kQueries; ++q) {
            weights[q] = softmax_weight(weights[q] - log_sums[q]);
            line[q] = weights[q] * (line[q] - means[q]);
          }
        }
        add_by_key(weights_, upstream, value_gradients, first);
        add_by_key(slopes, queries_, key_gradients, first);
        add_across(keys_, first, slopes);
      }
      PerQuery scales;
      scales.fill(scale_);
      store_result(gradients.queries + at, count, scales);
    });
    store(key_gradients, gradients.keys);
    store(value_gradients, gradients.values);
  }

 private:
  // Loads each block of queries, and calls `work` with the block's offset in the queries, its first
  // position, its count of positions, and its part of the log sums.
  template <typename Work>
  void for_each_block(const Work& work) {
    for (std::int64_t member = 0; member < head_.group; ++member) {
      for (std::int64_t top = 0; top < head_.length; top += kQueries) {
        const std::int64_t at = top * head_.query_stride + member * head_.width;
        const std::int64_t count = std::min(kQueries, head_.length - top);
        load_block(head_.queries + at, count, scale_, queries_, queries_across_);
        result_across_.clear();
        work(at, top, count, head_.log_sums + member * head_.length + top);
      }
    }
  }

  void load(const T* from, std::int64_t stride, std::int64_t rows, float factor,
            const Matrix& to) const {
    const std::int64_t width = head_.width;
    for (std::int64_t row = 0; row < rows; ++row, from += stride) {
      float* line = to[row];
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) line[i] = get(from + i) * factor;
    }
  }

  void load_block(const T* from, std::int64_t count, float factor, const Matrix& to,
                  const Matrix& across) const {
    if (count < kQueries) to.clear();
    load(from, head_.query_stride, count, factor, to);
    for (std::int64_t i = 0; i < width_; ++i) {
      float* line = across[i];
      const float* column = to[0] + i;
      for (std::int64_t q = 0; q < kQueries; ++q) line[q] = column[q * width_];
    }
  }

  void store(const Matrix& from, T* to) const {
    const std::int64_t width = head_.width;
    for (std::int64_t row = 0; row < head_.length; ++row, to += head_.key_stride) {
      const float* line = from[row];
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) put(to + i, line[i]);
    }
  }

  void store_result(T* to, std::int64_t count, const PerQuery& factors) const {
    const std::int64_t width = head_.width;
    for (std::int64_t q = 0; q < count; ++q, to += head_.query_stride) {
      const float* column = result_across_[0] + q;
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) put(to + i, column[i * kQueries] * factors[q]);
    }
  }

  [[nodiscard]] PerQuery dots(const Matrix& block, const T* other, std::int64_t count) const {
    const std::int64_t width = head_.width;
    PerQuery sums{};
    for (std::int64_t q = 0; q < count; ++q, other += head_.query_stride) {
      const float* line = block[q];
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (std::int64_t i = 0; i < width; ++i) sum += line[i] * get(other + i);
      sums[q] = sum;
    }
    return sums;
  }

  // out[key, query] = rows[first + key] . across[:, query]
  void against_queries(const Matrix& rows, std::int64_t first, const Matrix& across,
                       const Matrix& out) const {
    Tiling::multiply({kKeys, kQueries, width_, rows[first], width_, 1, across[0], out[0], false});
  }

  // result_across_[:, query] += the sum of factors[key, query] rows[first + key]
  void add_across(const Matrix& rows, std::int64_t first, const Matrix& factors) const {
    Tiling::multiply(
        {width_, kQueries, kKeys, rows[first], 1, width_, factors[0], result_across_[0], true});
  }

  // out[first + key] += the sum of factors[key, query] block[query]
  void add_by_key(const Matrix& factors, const Matrix& block, const Matrix& out,
                  std::int64_t first) const {
    Tiling::multiply(
        {kKeys, width_, kQueries, factors[0], kQueries, 1, block[0], out[first], true});
  }

  void form_logits(std::int64_t first, std::int64_t top) const {
    static_assert(kKeys == kQueries, "only the block on the diagonal is masked");
    against_queries(keys_, first, queries_across_, weights_);
    for (std::int64_t key = 0; first == top && key < kKeys; ++key)
      std::fill_n(weights_[key], key, -INFINITY);
  }

  // Turns the logits into weights, and rescales what earlier blocks gave to the new largest logits.
  void add_to_softmax(PerQuery& largest, PerQuery& sums) const {
    PerQuery now = largest;
    for (std::int64_t key = 0; key < kKeys; ++key) {
      const float* logits = weights_[key];
#pragma omp simd
      for (std::int64_t q = 0; q < kQueries; ++q) now[q] = logits[q] > now[q] ? logits[q] : now[q];
    }
    PerQuery added{};
    for (std::int64_t key = 0; key < kKeys; ++key) {
      float* line = weights_[key];
#pragma omp simd
      for (std::int64_t q = 0; q < kQueries; ++q) {
        line[q] = softmax_weight(line[q] - now[q]);
        added[q] += line[q];
      }
    }
    PerQuery factors;
#pragma omp simd
    for (std::int64_t q = 0; q < kQueries; ++q) {
      factors[q] = softmax_weight(largest[q] - now[q]);
      sums[q] = sums[q] * factors[q] + added[q];
    }
    largest = now;
    for (std::int64_t i = 0; i < width_; ++i) {
      float* line = result_across_[i];
#pragma omp simd
      for (std::int64_t q = 0; q < kQueries; ++q) line[q] *= factors[q];
    }
  }

  const CausalAttention<T>& head_;
  // Both are padded with zeros.
  std::int64_t width_;
  std::int64_t length_;
  float scale_;
  Matrix keys_;
  Matrix values_;
  // The present block of queries, scaled, and its transpose.
  Matrix queries_;
  Matrix queries_across_;
  Matrix weights_;
  // The transpose of the block's output, or of its queries' gradient.
  Matrix result_across_;
};

#ifdef __x86_64__
#define MUOND_FOR(features) __attribute__((flatten, target(features)))
#else
#define MUOND_FOR(features)
#endif

template <typename T, typename Work>
MUOND_FOR("avx512f,avx512bw,avx512vl,avx512dq,fma")
void with_avx512(const CausalAttention<T>& head, const Work& work) {
  work(Head<T, Tiles<16, 4>>(head));
}

template <typename T, typename Work>
MUOND_FOR("avx2,fma")
void with_avx2(const CausalAttention<T>& head, const Work& work) {
  work(Head<T, Tiles<8, 2>>(head));
}

template <typename T, typename Work>
void dispatch(const CausalAttention<T>& head, const Work& work) {
  static const bool is_wide = at::get_cpu_capability() == "AVX512";
  is_wide ? with_avx512(head, work) : with_avx2(head, work);
}

}  // namespace

template <typename T>
void CausalAttention<T>::forward() const {
  dispatch(*this, [](auto&& head) { head.forward(); });
}

template <typename T>
void CausalAttention<T>::backward(const Gradients& gradients) const {
  dispatch(*this, [&](auto&& head) { head.backward(gradients); });
}

bool causal_attention_gains(bool is_bf16) {
#ifdef __x86_64__
  static const bool has_vectors = at::get_cpu_capability().starts_with("AVX");
  return has_vectors && !(is_bf16 && __builtin_cpu_supports("amx-bf16"));
#else
  return false;
#endif
}

template struct CausalAttention<float>;
template struct CausalAttention<c10::BFloat16>;

}  // namespace muond::ops
