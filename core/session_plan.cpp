#include "core/session_plan.h"

#include <c10/util/accumulate.h>

#include <set>

#include "core/base/require.h"

namespace muond {
namespace {

PlanOptions plan_options(const SessionSettings& settings, int world_size) {
  // A GPU needs large batches to fill it. A CPU gains nothing from them, and they coarsen the
  // balance.
  const bool on_gpu = settings.hardware == NsHardware::kGpu;
  return {.world_size = world_size,
          .layout = settings.layout,
          .orthogonalized = std::bind_front(orthogonalized_shape, settings.optimizer.muon),
          .cost =
              [&](std::int64_t rows, std::int64_t cols) {
                return choose_ns_method(settings.optimizer, settings.hardware, rows, cols)
                    .flops(rows, cols);
              },
          .batch_elements = settings.batch_elements.value_or(on_gpu ? 1 << 25 : 0),
          .buffer_elements = settings.buffer_elements.value_or(on_gpu ? 1 << 26 : 1 << 23),
          .hosts = settings.memory.hosts,
          .replicas = settings.replicas};
}

void check_layout(const TrainerLayout& layout, const Parameter& p, int world_size) {
  const std::string& name = p.spec.name;
  require(layout.type == at::kFloat || layout.type == at::kBFloat16 || layout.type == at::kHalf,
          name, " must be FP32, BF16 or FP16");
  require(!layout.shape.empty() && c10::multiply_integers(layout.shape) == p.rows * p.cols &&
              std::ssize(layout.boxes) == world_size,
          "the layout of ", name, " does not fit its shape or the rank count");
  for (const Box& box : layout.boxes) {
    const Box whole = Box::whole(layout.shape);
    require(box.offsets.size() == whole.sizes.size() && box.sizes.size() == whole.sizes.size() &&
                box.overlap(whole) == box,
            "a rank's part of ", name, " lies outside it");
  }
}

// A rank updates the rows that it holds whole. The plan deals the rest.
void follow_trainer(std::span<const TrainerLayout> layouts, std::span<const Parameter> parameters,
                    std::vector<TensorRows>& tensors, PlanOptions& options) {
  require(layouts.size() == parameters.size(), "there must be a layout for each parameter");
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const TrainerLayout& layout = layouts[index];
    TensorRows& tensor = tensors[index];
    if (!tensor.trainable) {
      tensor.rows = 0;
      continue;
    }
    check_layout(layout, parameters[index], options.world_size);
    if (layout.has_ranges()) options.fixed_rows[index] = layout.rows_in_place(tensor.cols);
  }
}

}  // namespace

SessionPlan::SessionPlan(std::vector<Parameter> routed, SessionSettings given, int world_size)
    : settings(std::move(given)),
      parameters(std::move(routed)),
      reduction{{1, Hosts({1}), SumScope::kRank}, settings.reduce_type} {
  const ExpertPlaces& experts = settings.memory.experts;
  std::vector<TensorRows> tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& p : parameters) {
    const bool trainable = p.route != Route::kFrozen;
    const bool is_averaged = trainable && settings.average_decay;
    const auto floats = std::ranges::count(state_kinds(settings.optimizer, p.route, is_averaged),
                                           StateKind::Per::kElement, &StateKind::per);
    tensors.push_back({p.rows, p.cols, p.matrix_rows, static_cast<int>(floats), trainable,
                       is_averaged, p.order, experts.expert_of(static_cast<int>(tensors.size()))});
  }
  PlanOptions options = plan_options(settings, world_size);
  for (const auto& [tensor, counts] : settings.fixed_rows)
    options.fixed_rows[tensor] = in_rank_order(counts);
  if (!settings.trainer_layouts.empty())
    follow_trainer(settings.trainer_layouts, parameters, tensors, options);
  for (std::set<int> seen; std::vector<int> stage : settings.stages) {
    std::erase_if(stage, [&](int index) { return !seen.insert(index).second; });
    first_read.push_back(std::move(stage));
  }
  // Sharded weights travel a stage at a time, so each stage should load all links alike.
  if (settings.memory.has_sharded_weights()) options.groups = first_read;
  teams = plan_teams(std::move(tensors), options, experts);
  shards = join_plans(teams);

  reduction.schedule = {settings.lanes.value_or(world_size), shards.hosts,
                        settings.memory.partial_sums, experts.group_ranks()};
  // A whole stage must be on its way while the next is computed.
  reduction.window = shards.buffer_elements;
  if (first_read.size() < 2) return;
  for (const std::vector<int>& stage : first_read) {
    std::int64_t elements = 0;
    for (const int index : stage) {
      const TensorRows& tensor = shards.tensors[index];
      if (tensor.trainable && experts.holds(0, index)) elements += tensor.rows * tensor.cols;
    }
    reduction.window = std::max(reduction.window, elements);
  }
}

bool SessionPlan::overlaps_update() const {
  return shards.world_size > 1 && settings.trainer_layouts.empty() &&
         (shards.hosts.count() > 1 || settings.hardware == NsHardware::kGpu);
}

OptimizerStep::Options SessionPlan::step_options() const {
  return {settings.hardware, overlaps_update(), settings.mirrors_symmetric_results,
          settings.average_decay};
}

}  // namespace muond
