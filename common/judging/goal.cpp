#include "common/judging/goal.h"

#include <algorithm>

#include "common/formats/metrics_file.h"

namespace muond {
namespace {

constexpr const char* kAverageLoss = "val_loss_ema";

std::optional<double> find(const google::protobuf::Map<std::string, double>& scalars,
                           const std::string& name) {
  const auto found = scalars.find(name);
  return found == scalars.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

Goal::Goal(const v1::Job& job)
    : metric_(job.training().has_best() ? job.training().best().metric() : "val_loss"),
      is_max_(job.training().best().goal() == "max"),
      is_result_(job.training().has_best() || job.training().has_stop_after_evaluations()) {}

std::optional<double> Goal::score(const v1::StepMetrics& row) const {
  if (metric_ == "val_loss" && row.has_val_loss()) return row.val_loss();
  if (metric_ == kAverageLoss && row.has_val_loss_ema()) return row.val_loss_ema();
  return find(row.scalars(), metric_);
}

std::optional<double> Goal::score(const v1::Manifest& saved, const RunFolder& folder) const {
  if (metric_ == "val_loss" && saved.has_val_loss()) return saved.val_loss();
  if (const std::optional<double> held = find(saved.val_scalars(), metric_)) return held;
  // It is of an earlier release, or a pause put its evaluation off until after the save.
  const std::optional<v1::StepMetrics> row = row_at(folder.metrics(), saved.step());
  return row ? score(*row) : std::nullopt;
}

void Goal::advance(std::optional<v1::Standing>& standing, const v1::StepMetrics& row) const {
  const std::optional<double> now = score(row);
  if (now && (!standing || cost(*now) < cost(standing->score()))) {
    v1::Standing& best = standing.emplace();
    best.set_metric(metric_);
    best.set_goal(is_max_ ? "max" : "min");
    best.set_score(*now);
    best.set_step(row.step());
    best.set_is_result(is_result_);
  } else if (standing && is_evaluated(row)) {
    standing->set_evaluations_since(standing->evaluations_since() + 1);
  }
}

bool is_evaluated(const v1::StepMetrics& row) {
  return row.has_val_loss() || std::ranges::any_of(row.scalars(), [](const auto& scalar) {
           return scalar.first.starts_with("val_");
         });
}

void keep_evaluation(const v1::StepMetrics& row, v1::Manifest& manifest) {
  if (row.has_val_loss()) manifest.set_val_loss(row.val_loss());
  auto& kept = *manifest.mutable_val_scalars();
  if (row.has_val_loss_ema()) kept[kAverageLoss] = row.val_loss_ema();
  for (const auto& [name, value] : row.scalars()) {
    if (name.starts_with("val_")) kept[name] = value;
  }
}

}  // namespace muond
