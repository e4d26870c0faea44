#include "worker/report/side_files.h"

#include <fmt/format.h>

#include "common/formats/metrics_file.h"

namespace muond {

template <typename Writer, typename Work>
void SideFiles::guarded(std::optional<Writer>& writer, Work work) {
  try {
    work();
  } catch (const std::runtime_error& error) {
    writer.reset();
    const char* reader = std::is_same_v<Writer, EventFile> ? "TensorBoard" : "the dashboard";
    warn_(reader,
          fmt::format("{}; training goes on, and the file for {} is rebuilt at a later save",
                      error.what(), reader));
  }
}

void SideFiles::follow_series(std::int64_t step) {
  guarded(series_, [&] { series_.emplace(folder_).follow(step); });
}

void SideFiles::begin(std::int64_t step) {
  follow_series(step);
  guarded(events_, [&] { open_events(step); });
}

EventFile& SideFiles::open_events(std::int64_t step) {
  EventFile& events = events_.emplace(folder_.tensorboard(), attempt_);
  events.restart_after(step);
  events.add_hyperparameters(folder_.job());
  return events;
}

void SideFiles::add(const v1::StepMetrics& row) {
  if (series_) guarded(series_, [&, &series = *series_] { series.append(row); });
  if (events_) guarded(events_, [&, &events = *events_] { events.add_row(row, ""); });
}

void SideFiles::add(const v1::ParameterStats& row) {
  if (events_) guarded(events_, [&, &events = *events_] { events.add_row(row, "/" + row.name()); });
}

void SideFiles::replace_last(const v1::StepMetrics& row) {
  follow_series(row.step() - 1);
  if (!events_) return;
  guarded(events_, [&, &events = *events_] {
    std::vector<std::pair<std::string, double>> added;
    if (row.has_val_loss()) added.emplace_back("val_loss", row.val_loss());
    if (row.has_val_loss_ema()) added.emplace_back("val_loss_ema", row.val_loss_ema());
    for (const auto& [name, value] : row.scalars()) {
      if (name.starts_with("val_")) added.emplace_back(name, value);
    }
    events.add_scalars(row.step(), added);
  });
}

void SideFiles::mend(std::int64_t step) {
  if (!series_) follow_series(step);
  if (events_) return;
  guarded(events_, [&] {
    EventFile& events = open_events(0);
    scan_rows<v1::StepMetrics>(folder_.metrics(), 0, [&](const v1::StepMetrics& row) {
      events.add_row(row, "");
      return true;
    });
    scan_rows<v1::ParameterStats>(folder_.parameter_stats(), 0, [&](const v1::ParameterStats& row) {
      events.add_row(row, "/" + row.name());
      return true;
    });
  });
}

}  // namespace muond
