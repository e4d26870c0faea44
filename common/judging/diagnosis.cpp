#include "common/judging/diagnosis.h"

#include <fmt/format.h>

#include <array>

#include "common/formats/metrics_file.h"
#include "core/base/wording.h"

namespace muond {

void Diagnosis::see(const v1::StepMetrics& row, std::span<const v1::ParameterStats> parameters,
                    const Details& details) {
  const bool follows = std::exchange(step_, row.step()) + 1 == row.step();
  if (std::exchange(skipped_steps_, row.skipped_steps()) < row.skipped_steps() &&
      (follows || !row.has_grad_norm())) {
    const std::vector<std::string>& names = details.non_finite;
    findings_.add(
        "not_finite", names.empty() ? "" : names.front(), row.step(),
        {fmt::format("skipped step {}: {} was not finite", row.step(),
                     names.empty() ? "a gradient" : "the gradient of " + first_few(names, 3)),
         "data.skip_steps",
         fmt::format("`muonctl explain --step {} --recompute` shows whether a sample is the cause",
                     row.step())});
  }
  losses_.see(row);
  updates_.see(row, parameters, details.collapsed);
}

void Diagnosis::read(const RunFolder& folder, std::int64_t last_step,
                     const std::function<bool(std::int64_t)>& wants) {
  const auto parameters_of = [&](std::int64_t step) {
    std::vector<v1::ParameterStats> rows;
    scan_rows<v1::ParameterStats>(folder.parameter_stats(), step - 1, [&](const auto& row) {
      if (row.step() == step) rows.push_back(row);
      return row.step() == step;
    });
    return rows;
  };
  // The next measured step, so that the file is opened only for those.
  const auto measured_after = [&](std::int64_t step) {
    std::int64_t next = INT64_MAX;
    scan_rows<v1::ParameterStats>(folder.parameter_stats(), step, [&](const auto& row) {
      next = row.step();
      return false;
    });
    return next;
  };
  std::int64_t measured = 0;
  const auto take = [&](const v1::StepMetrics& row) {
    if (measured < row.step()) measured = measured_after(row.step() - 1);
    see(row, measured == row.step() ? parameters_of(measured) : std::vector<v1::ParameterStats>());
  };
  scan_evaluated(folder.metrics(), last_step, take, wants);
}

std::vector<Finding> Diagnosis::verdict() const {
  Findings all = findings_;
  if (const std::optional<std::string> grown = growth()) {
    const std::string key = updates_.faster_rate();
    all.add("diverged", "", step_,
            {"the run has diverged: " + *grown, key, "fork an earlier step with a lower " + key});
  }
  constexpr std::array kOrder{"rate_too_high",  "decay_too_high", "collapsed_update",
                              "rate_too_low",   "diverged",       "not_finite",
                              "growing_logits", "spike",          "overfitting"};
  std::vector<Finding> sorted = all.all();
  std::ranges::stable_sort(sorted, {}, [&](const Finding& finding) {
    return std::ranges::find(kOrder, finding.cause());
  });
  return sorted;
}

}  // namespace muond
