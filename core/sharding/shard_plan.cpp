#include "core/sharding/shard_plan.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace muond {
namespace {

// How far past an even share of the state or the work a rank may go to keep a matrix whole.
constexpr double kOwnerSlack = 0.08;

// Each rank's load, with the least loaded one at hand. Ties go to the lower rank.
template <typename Number>
class Loads {
 public:
  explicit Loads(int world_size) : loads_(world_size) {
    for (int rank = 0; rank < world_size; ++rank) order_.emplace(Number{}, rank);
  }

  [[nodiscard]] int lightest() const { return order_.begin()->second; }
  [[nodiscard]] Number of(int rank) const { return loads_[rank]; }

  void add(int rank, Number load) {
    order_.erase({loads_[rank], rank});
    order_.emplace(loads_[rank] += load, rank);
  }

 private:
  std::vector<Number> loads_;
  std::set<std::pair<Number, int>> order_;
};

void form_batches(ShardPlan& plan, const PlanOptions& options) {
  std::map<std::tuple<std::int64_t, std::int64_t, int>, std::vector<int>> by_shape;
  for (int tensor = 0; tensor < std::ssize(plan.tensors); ++tensor) {
    const std::int64_t cols = plan.tensors[tensor].cols;
    std::int64_t first_row = 0;
    for (int index = 0; const std::int64_t rows : plan.tensors[tensor].matrix_rows) {
      by_shape[{rows, cols, plan.tensors[tensor].expert}].push_back(
          static_cast<int>(plan.matrices.size()));
      plan.matrices.push_back({tensor, index++, first_row, rows, cols});
      first_row += rows;
    }
  }
  for (const auto& [shape, matrices] : by_shape) {
    const Shape whole{std::get<0>(shape), std::get<1>(shape)};
    const auto [rows, cols] =
        options.orthogonalized ? options.orthogonalized(whole.rows, whole.cols) : whole;
    const std::int64_t most = std::max<std::int64_t>(1, options.batch_elements / (rows * cols));
    const std::int64_t count = std::ssize(matrices);
    const std::int64_t batches = (count + most - 1) / most;
    const double cost = options.cost(rows, cols);
    // Dealt in turns, so that each layer's gradients go to several ranks, and use all links at
    // once.
    for (std::int64_t i = 0; i < batches; ++i) {
      Batch& batch = plan.batches.emplace_back();
      for (std::int64_t at = i; at < count; at += batches) batch.matrices.push_back(matrices[at]);
      batch.shape = {rows, cols};
      batch.cost = cost * static_cast<double>(batch.matrices.size());
    }
  }
}

// The rank whose fixed rows hold all of the batch's matrices, if there is one.
std::optional<int> sole_holder(const ShardPlan& plan, const Batch& batch,
                               const PlanOptions& options) {
  std::set<int> holders;
  for (const int index : batch.matrices) {
    const Matrix& matrix = plan.matrices[index];
    const auto runs = options.fixed_rows.find(matrix.tensor);
    if (runs == options.fixed_rows.end()) return std::nullopt;
    for (const auto [rank, first_row, rows] : runs->second) {
      if (first_row < matrix.first_row + matrix.rows && matrix.first_row < first_row + rows)
        holders.insert(rank);
    }
  }
  return holders.size() == 1 ? std::optional(*holders.begin()) : std::nullopt;
}

// A batch stays with a rank that holds all of it, as far as an even share of the work allows. The
// others go, costliest first, to the least loaded rank of any replica.
void assign_batches(ShardPlan& plan, const PlanOptions& options) {
  std::ranges::stable_sort(plan.batches, std::greater(), &Batch::cost);
  const int workers = plan.world_size * plan.replicas;
  double even_share = 0;
  for (const Batch& batch : plan.batches) even_share += batch.cost / workers;
  Loads<double> work(workers);
  const auto assign = [&](Batch& batch, int worker) {
    batch.rank = worker % plan.world_size;
    batch.replica = worker / plan.world_size;
    work.add(worker, batch.cost);
  };
  std::vector<Batch*> travelling;
  for (int index = 0; Batch& batch : plan.batches) {
    for (const int matrix : batch.matrices) plan.matrices[matrix].batch = index;
    ++index;
    const std::optional<int> holder =
        plan.replicas == 1 ? sole_holder(plan, batch, options) : std::nullopt;
    if (holder && work.of(*holder) + batch.cost <= even_share * (1 + kOwnerSlack)) {
      assign(batch, *holder);
    } else {
      travelling.push_back(&batch);
    }
  }
  for (Batch* batch : travelling) assign(*batch, work.lightest());
}

// Gives rows to ranks, as the plan's pieces.
class RowDealer {
 public:
  explicit RowDealer(ShardPlan& plan) : plan_(plan), state_(plan.world_size) {
    first_matrix_.resize(plan.tensors.size());
    for (int matrix = static_cast<int>(plan.matrices.size()) - 1; matrix >= 0; --matrix) {
      first_matrix_[plan.matrices[matrix].tensor] = matrix;
    }
  }

  // Raises each rank's even share by its part of these tensors.
  void make_room_for(const std::vector<int>& tensors) {
    for (const int index : tensors) all_ += plan_.tensors[index].rows * row_floats(index);
    const std::int64_t before =
        std::exchange(even_share_, (all_ + plan_.world_size - 1) / plan_.world_size);
    slack_ = kOwnerSlack * static_cast<double>(even_share_ - before);
  }

  void deal(int tensor, const std::vector<RowRun>& runs) {
    std::int64_t dealt = 0;
    for (const auto [rank, first_row, rows] : runs) {
      dealt += rows;
      if (rank >= plan_.world_size || rows < 0 || first_row + rows > plan_.tensors[tensor].rows)
        throw std::invalid_argument("a row partition is beyond the ranks or the rows");
      give(tensor, first_row, rows, rank);
    }
    if (dealt != plan_.tensors[tensor].rows)
      throw std::invalid_argument("a row partition must sum to the rows");
  }

  // The odd rows go to the ranks that hold least.
  void deal_evenly(int tensor) {
    const std::int64_t rows = plan_.tensors[tensor].rows;
    std::vector<int> ranks(plan_.world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return state_.of(rank); });
    std::vector<std::int64_t> counts(plan_.world_size, rows / plan_.world_size);
    for (int i = 0; i < rows % plan_.world_size; ++i) ++counts[ranks[i]];
    deal(tensor, in_rank_order(counts));
  }

  [[nodiscard]] bool try_whole(const Matrix& matrix, int rank) {
    const auto load =
        static_cast<double>(state_.of(rank) + matrix.rows * row_floats(matrix.tensor));
    if (load > static_cast<double>(even_share_) + slack_) return false;
    give(matrix.tensor, matrix.first_row, matrix.rows, rank);
    return true;
  }

  // Fills ranks up to an even share: first `preferred`, if it is not -1, then the lightest.
  void fill(int tensor, std::int64_t first_row, std::int64_t rows, int preferred) {
    const auto room = [&](int rank) {
      return (even_share_ - state_.of(rank)) / row_floats(tensor);
    };
    while (rows > 0) {
      const int rank = preferred >= 0 && room(preferred) > 0 ? preferred : state_.lightest();
      const std::int64_t count = std::clamp<std::int64_t>(room(rank), 1, rows);
      give(tensor, first_row, count, rank);
      first_row += count;
      rows -= count;
    }
  }

 private:
  [[nodiscard]] std::int64_t row_floats(int tensor) const {
    return plan_.tensors[tensor].cols * plan_.tensors[tensor].state_floats;
  }

  // The matrix that holds a row, or -1.
  [[nodiscard]] int matrix_at(int tensor, std::int64_t row) const {
    const std::int64_t count = std::ssize(plan_.tensors[tensor].matrix_rows);
    if (count == 0) return -1;
    const auto first = plan_.matrices.begin() + first_matrix_[tensor];
    const auto after = std::ranges::upper_bound(first, first + count, row, {}, &Matrix::first_row);
    return static_cast<int>(after - plan_.matrices.begin()) - 1;
  }

  // Cuts at each matrix's edge, and so that one copy of a piece from every rank fits the buffer.
  void give(int tensor, std::int64_t first_row, std::int64_t rows, int rank) {
    if (rows == 0) return;
    state_.add(rank, rows * row_floats(tensor));
    const std::int64_t most = std::max<std::int64_t>(
        1, plan_.buffer_elements / plan_.world_size / plan_.tensors[tensor].cols);
    for (const std::int64_t end = first_row + rows; first_row < end;) {
      const int matrix = matrix_at(tensor, first_row);
      const std::int64_t edge =
          matrix < 0 ? end : plan_.matrices[matrix].first_row + plan_.matrices[matrix].rows;
      const std::int64_t count = std::min({most, end - first_row, edge - first_row});
      plan_.pieces.push_back({tensor, matrix, first_row, count, rank});
      first_row += count;
    }
  }

  ShardPlan& plan_;
  Loads<std::int64_t> state_;
  std::int64_t all_ = 0;
  std::int64_t even_share_ = 0;
  double slack_ = 0;
  std::vector<int> first_matrix_;
};

// `matrices` are those of `tensors`, the costliest first.
void deal_group(const ShardPlan& plan, const std::vector<int>& tensors,
                const std::vector<Matrix>& matrices, const PlanOptions& options,
                RowDealer& dealer) {
  dealer.make_room_for(tensors);
  std::vector<Matrix> too_large;
  for (const Matrix& matrix : matrices) {
    if (options.fixed_rows.contains(matrix.tensor)) continue;
    if (!dealer.try_whole(matrix, plan.batches[matrix.batch].rank)) too_large.push_back(matrix);
  }
  for (const Matrix& matrix : too_large) {
    dealer.fill(matrix.tensor, matrix.first_row, matrix.rows, plan.batches[matrix.batch].rank);
  }
  for (const int tensor : tensors) {
    if (plan.tensors[tensor].matrix_rows.empty() && !options.fixed_rows.contains(tensor)) {
      dealer.fill(tensor, 0, plan.tensors[tensor].rows, -1);
    }
  }
}

void deal_to_owners(const ShardPlan& plan, const PlanOptions& options, RowDealer& dealer) {
  std::vector<std::vector<int>> groups = options.groups;
  if (groups.empty()) {
    groups.emplace_back(plan.tensors.size());
    std::iota(groups.front().begin(), groups.front().end(), 0);
  }
  std::vector<std::size_t> group_of(plan.tensors.size());
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const int tensor : groups[group]) group_of[tensor] = group;
  }
  std::vector<std::vector<Matrix>> matrices(groups.size());
  for (const Batch& batch : plan.batches) {
    for (const int index : batch.matrices)
      matrices[group_of[plan.matrices[index].tensor]].push_back(plan.matrices[index]);
  }
  for (std::size_t group = 0; group < groups.size(); ++group)
    deal_group(plan, groups[group], matrices[group], options, dealer);
}

}  // namespace

Hosts PlanOptions::checked_hosts() const {
  Hosts all(hosts.empty() ? std::vector{world_size} : hosts);
  if (all.ranks() != world_size)
    throw std::invalid_argument("the hosts' ranks must add up to the world's");
  return all;
}

std::vector<RowRun> in_rank_order(const std::vector<std::int64_t>& counts) {
  std::vector<RowRun> runs;
  runs.reserve(counts.size());
  for (std::int64_t first_row = 0; const std::int64_t rows : counts) {
    runs.push_back({static_cast<int>(runs.size()), first_row, rows});
    first_row += rows;
  }
  return runs;
}

ShardPlan plan_shards(std::vector<TensorRows> tensors, const PlanOptions& options) {
  ShardPlan plan;
  plan.world_size = options.world_size;
  plan.replicas = options.replicas;
  plan.hosts = options.checked_hosts();
  plan.buffer_elements = options.buffer_elements;
  plan.tensors = std::move(tensors);
  form_batches(plan, options);
  assign_batches(plan, options);

  RowDealer dealer(plan);
  for (const auto& [tensor, runs] : options.fixed_rows) dealer.deal(tensor, runs);
  if (options.layout == ShardLayout::kOwner) {
    deal_to_owners(plan, options, dealer);
  } else {
    for (int tensor = 0; tensor < std::ssize(plan.tensors); ++tensor) {
      if (!options.fixed_rows.contains(tensor)) dealer.deal_evenly(tensor);
    }
  }
  std::ranges::sort(plan.pieces, {},
                    [](const Piece& p) { return std::tuple(p.tensor, p.first_row); });
  return plan;
}

std::vector<int> ShardPlan::pieces_of(int tensor) const {
  const auto found = std::ranges::equal_range(pieces, tensor, {}, &Piece::tensor);
  std::vector<int> indices(found.size());
  std::iota(indices.begin(), indices.end(), static_cast<int>(found.begin() - pieces.begin()));
  return indices;
}

std::span<const Piece> ShardPlan::pieces_of(const Matrix& matrix) const {
  const auto from = [&](std::int64_t row) {
    return std::ranges::lower_bound(pieces, std::pair(matrix.tensor, row), {}, [](const Piece& p) {
      return std::pair(p.tensor, p.first_row);
    });
  };
  return {from(matrix.first_row), from(matrix.first_row + matrix.rows)};
}

ByRank ShardPlan::by_rank(const std::function<std::int64_t(const Piece&)>& amount) const {
  ByRank totals(world_size);
  for (const Piece& piece : pieces) totals[piece.rank] += amount(piece);
  return totals;
}

std::size_t WaveDealer::deal(int rank, std::int64_t size) {
  Fill& fill = ranks_[rank];
  if (fill.size > 0 && fill.size + size > limit_) fill = {fill.wave + 1, 0};
  fill.size += size;
  return fill.wave;
}

}  // namespace muond
