#include "common/series_file.h"

#include <fcntl.h>

#include <cmath>
#include <cstring>

#include "common/metrics_file.h"

namespace muond {
namespace {

// Fields of StepMetrics. The layout is part of what a release stores, so it has room to spare.
constexpr std::array kColumns{"loss",        "val_loss",
                              "grad_norm",   "lr_muon",
                              "lr_adamw",    "tokens_per_second",
                              "step_ms",     "optimizer_ms",
                              "aux_loss",    "max_attention_logit",
                              "clip_factor", "mfu"};

struct Row {
  std::int64_t step = 0;
  // NaN where there is none.
  std::array<float, 14> values{};
};

constexpr std::int64_t kRowBytes = sizeof(Row);
constexpr std::int64_t kRowsPerRead = 16384;

// Passes each row to `take`, until that returns false.
template <typename Take>
void scan(const File& file, Take take) {
  for (std::int64_t offset = 0;; offset += kRowsPerRead * kRowBytes) {
    const std::string bytes = file.read_at(offset, kRowsPerRead * kRowBytes);
    for (std::int64_t at = 0; at + kRowBytes <= std::ssize(bytes); at += kRowBytes) {
      Row row;
      std::memcpy(&row, bytes.data() + at, kRowBytes);
      if (!take(row)) return;
    }
    if (std::ssize(bytes) < kRowsPerRead * kRowBytes) return;
  }
}

}  // namespace

SeriesWriter::SeriesWriter(const fs::path& path) : file_(path, O_RDWR | O_CREAT | O_APPEND) {}

void SeriesWriter::follow(const fs::path& metrics, std::int64_t step) {
  std::int64_t good_rows = 0;
  std::int64_t last = 0;
  scan(file_, [&](const Row& row) {
    if (row.step < 1 || row.step > step || (good_rows > 0 && row.step != last + 1)) return false;
    ++good_rows;
    last = row.step;
    return true;
  });
  file_.truncate(good_rows * kRowBytes);
  scan_rows<v1::StepMetrics>(metrics, last, [&](const v1::StepMetrics& row) {
    append(row);
    return true;
  });
}

void SeriesWriter::append(const v1::StepMetrics& row) {
  Row packed{row.step()};
  packed.values.fill(NAN);
  for (std::size_t column = 0; column < kColumns.size(); ++column) {
    const auto* field = v1::StepMetrics::descriptor()->FindFieldByName(kColumns.at(column));
    const auto* reflection = v1::StepMetrics::GetReflection();
    if (reflection->HasField(row, field))
      packed.values.at(column) = static_cast<float>(reflection->GetDouble(row, field));
  }
  file_.write({reinterpret_cast<const char*>(&packed), sizeof packed});
}

std::map<std::string, std::vector<std::pair<std::int64_t, float>>> read_series(
    const fs::path& path, std::int64_t buckets) {
  using Point = std::pair<std::int64_t, float>;
  std::map<std::string, std::vector<Point>> series;
  if (!fs::exists(path)) return series;
  const File file(path, O_RDONLY);
  const std::int64_t rows_each =
      std::max<std::int64_t>(1, (file.size() / kRowBytes + buckets - 1) / buckets);

  std::array<Point, kColumns.size()> least;
  std::array<Point, kColumns.size()> greatest;
  const auto close_bucket = [&] {
    for (std::size_t column = 0; column < kColumns.size(); ++column) {
      const auto [first, second] = std::minmax(least[column], greatest[column]);
      if (first.first != 0) series[kColumns[column]].push_back(first);
      if (second.first != first.first) series[kColumns[column]].push_back(second);
    }
    least = greatest = {};
  };
  std::int64_t rows = 0;
  scan(file, [&](const Row& row) {
    for (std::size_t column = 0; column < kColumns.size(); ++column) {
      const float value = row.values[column];
      if (!std::isfinite(value)) continue;
      if (least[column].first == 0 || value < least[column].second)
        least[column] = {row.step, value};
      if (greatest[column].first == 0 || value >= greatest[column].second)
        greatest[column] = {row.step, value};
    }
    if (++rows % rows_each == 0) close_bucket();
    return true;
  });
  close_bucket();
  return series;
}

}  // namespace muond
