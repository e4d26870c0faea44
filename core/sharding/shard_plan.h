#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "core/sharding/element_order.h"
#include "core/sharding/hosts.h"

namespace muond {

// A parameter as the sharding sees it: `rows` rows of `cols` elements.
struct TensorRows {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  // The row count of each matrix to orthogonalize, summing to `rows`; or none.
  std::vector<std::int64_t> matrix_rows;
  // FP32 numbers kept per element, the master included.
  int state_floats = 1;
  bool trainable = true;
  // One of those numbers is an average of the master.
  bool is_averaged = false;
  ElementOrder order;
  // Its expert's number within a layer, or -1.
  int expert = -1;
};

enum class ShardLayout : std::uint8_t { kOwner, kRows };

struct RowRun {
  int rank;
  std::int64_t first_row;
  std::int64_t rows;
};

struct Shape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
};

struct PlanOptions {
  // Throws if `hosts` does not add up to the world.
  [[nodiscard]] Hosts checked_hosts() const;

  int world_size = 1;
  ShardLayout layout = ShardLayout::kOwner;
  // The shape that is orthogonalized for a matrix. Default: its own.
  std::function<Shape(std::int64_t rows, std::int64_t cols)> orthogonalized;
  // The work of orthogonalizing one such shape.
  std::function<double(std::int64_t rows, std::int64_t cols)> cost;
  // Matrices of one shape share a batch while it stays within this many elements.
  std::int64_t batch_elements = 0;
  // Bounds each rank's transfer buffers, in elements, unless one row or one batch is larger.
  std::int64_t buffer_elements = std::int64_t{1} << 24;
  // By tensor index: runs that cover its rows once, in place of the layout's choice.
  std::map<int, std::vector<RowRun>> fixed_rows;
  // Each host's rank count. Empty for one host.
  std::vector<int> hosts;
  // If there are any, the `owner` layout spreads each group's tensors evenly over the ranks. Each
  // tensor is in one group.
  std::vector<std::vector<int>> groups;
  // How many copies of the world hold the same state, and share the orthogonalization.
  int replicas = 1;
};

// The runs of a row count for each rank, in rank order.
[[nodiscard]] std::vector<RowRun> in_rank_order(const std::vector<std::int64_t>& counts);

// Consecutive rows of one tensor, within one matrix, whose state lives on one rank.
struct Piece {
  int tensor;
  int matrix;  // Index into ShardPlan::matrices, or -1.
  std::int64_t first_row;
  std::int64_t rows;
  int rank;
};

struct Matrix {
  int tensor;
  int index_in_tensor;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t cols;
  int batch = 0;
};

// Matrices of one shape, orthogonalized together on one rank. Which matrices share a batch depends
// on the model alone, since a batched matmul's rounding may depend on its size. Experts of
// different numbers share none, since they may lie on different ranks.
struct Batch {
  std::vector<int> matrices;
  // Of what is orthogonalized for each.
  Shape shape;
  double cost = 0;
  int rank = 0;
  int replica = 0;
};

using ByRank = std::vector<std::int64_t>;

inline constexpr std::int64_t kFloatBytes = sizeof(float);

struct ShardPlan {
  int world_size = 1;
  int replicas = 1;
  std::int64_t buffer_elements = 0;
  std::vector<TensorRows> tensors;
  // By tensor, then by row. None is empty, and together they cover every row once.
  std::vector<Piece> pieces;
  std::vector<Matrix> matrices;
  std::vector<Batch> batches;
  Hosts hosts{{1}};

  // Indices into `pieces`.
  [[nodiscard]] std::vector<int> pieces_of(int tensor) const;
  [[nodiscard]] std::span<const Piece> pieces_of(const Matrix& matrix) const;
  [[nodiscard]] std::int64_t elements(const Piece& piece) const {
    return piece.rows * tensors[piece.tensor].cols;
  }
  [[nodiscard]] std::int64_t trained_elements(const Piece& piece) const {
    return tensors[piece.tensor].trainable ? elements(piece) : 0;
  }
  // The sum of `amount` over each rank's pieces.
  [[nodiscard]] ByRank by_rank(const std::function<std::int64_t(const Piece&)>& amount) const;
  // The most of a piece that is orthogonalized.
  [[nodiscard]] std::int64_t orthogonalized_elements(const Piece& piece) const {
    const Shape shape = batches[matrices[piece.matrix].batch].shape;
    return std::min(piece.rows, shape.rows) * shape.cols;
  }
  [[nodiscard]] int orthogonalizer(const Piece& piece) const {
    return batches[matrices[piece.matrix].batch].rank;
  }
};

// Balances first the orthogonalization and then the state over the ranks. Every rank computes the
// same plan, so it is never sent. A rank may end up with nothing.
[[nodiscard]] ShardPlan plan_shards(std::vector<TensorRows> tensors, const PlanOptions& options);

// Deals work items to waves, so that no rank's share of a wave passes `limit` unless a single item
// does. Each rank fills its waves from the first, so the ranks stay busy together.
class WaveDealer {
 public:
  WaveDealer(int world_size, std::int64_t limit) : ranks_(world_size), limit_(limit) {}

  // Returns the wave of an item that takes `size` on `rank`.
  [[nodiscard]] std::size_t deal(int rank, std::int64_t size);
  // The size of the rank's last wave.
  [[nodiscard]] std::int64_t filled(int rank) const { return ranks_[rank].size; }

 private:
  struct Fill {
    std::size_t wave = 0;
    std::int64_t size = 0;
  };

  std::vector<Fill> ranks_;
  std::int64_t limit_;
};

}  // namespace muond
