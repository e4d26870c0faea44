#include "common/formats/series_file.h"

#include <fcntl.h>

#include <cmath>
#include <cstring>

#include "common/formats/metrics_file.h"
#include "common/formats/text_file.h"

namespace muond {
namespace {

// Fields of StepMetrics. The layout is part of what a release stores, so it has room to spare.
constexpr std::array kColumns{"loss",        "val_loss",
                              "grad_norm",   "lr_muon",
                              "lr_adamw",    "tokens_per_second",
                              "step_ms",     "optimizer_ms",
                              "aux_loss",    "max_attention_logit",
                              "clip_factor", "mfu",
                              "val_loss_ema"};

constexpr std::size_t kRate = 5;
constexpr std::size_t kStepMs = 6;
static_assert(kColumns[kRate] == std::string_view("tokens_per_second") &&
              kColumns[kStepMs] == std::string_view("step_ms"));

struct Row {
  std::int64_t step = 0;
  // NaN where there is none.
  std::array<float, 14> values{};
};

struct ScalarRow {
  std::int64_t step = 0;
  float value = 0;
  // Padded with zeros.
  std::array<char, 116> name{};
};

constexpr int kFlags = O_RDWR | O_CREAT | O_APPEND;
constexpr std::int64_t kBytesPerRead = 1 << 20;

// Passes each row to `take`, until that returns false. Returns the bytes of the rows before that.
template <typename Own, typename Take>
std::int64_t scan(const File& file, Take take) {
  constexpr std::int64_t kRowBytes = sizeof(Own);
  static_assert(kBytesPerRead % kRowBytes == 0);
  for (std::int64_t offset = 0;;) {
    const std::string bytes = file.read_at(offset, kBytesPerRead);
    for (std::int64_t at = 0; at + kRowBytes <= std::ssize(bytes); at += kRowBytes) {
      Own row;
      std::memcpy(&row, bytes.data() + at, kRowBytes);
      if (!take(row)) return offset;
      offset += kRowBytes;
    }
    if (std::ssize(bytes) < kBytesPerRead) return offset;
  }
}

template <typename Own>
void write(File& file, const Own& row) {
  file.write({reinterpret_cast<const char*>(&row), sizeof row});
}

using Point = std::pair<std::int64_t, float>;

// Keeps the least and the greatest point of each bucket of steps.
class Extremes {
 public:
  void add(std::int64_t bucket, const Point& point) {
    if (!std::isfinite(point.second)) return;
    if (std::exchange(bucket_, bucket) != bucket) close();
    if (least_.first == 0 || point.second < least_.second) least_ = point;
    if (greatest_.first == 0 || point.second >= greatest_.second) greatest_ = point;
  }

  std::vector<Point> take() {
    close();
    return std::move(points_);
  }

 private:
  void close() {
    const auto [first, second] = std::minmax(least_, greatest_);
    if (first.first != 0) points_.push_back(first);
    if (second.first != first.first) points_.push_back(second);
    least_ = greatest_ = {};
  }

  std::int64_t bucket_ = 0;
  Point least_;
  Point greatest_;
  std::vector<Point> points_;
};

}  // namespace

SeriesWriter::SeriesWriter(RunFolder folder)
    : folder_(std::move(folder)), file_(folder_.series(), kFlags) {}

void SeriesWriter::follow(std::int64_t step) {
  std::int64_t last = 0;
  file_.truncate(scan<Row>(file_, [&](const Row& row) {
    if (row.step < 1 || row.step > step || (last > 0 && row.step != last + 1)) return false;
    last = row.step;
    return true;
  }));
  if (fs::exists(folder_.scalar_series())) {
    File& file = scalars_.emplace(folder_.scalar_series(), kFlags);
    file.truncate(scan<ScalarRow>(
        file, [&](const ScalarRow& row) { return row.step > 0 && row.step <= last; }));
  }
  scan_rows<v1::StepMetrics>(folder_.metrics(), last, [&](const v1::StepMetrics& row) {
    append(row);
    return true;
  });
}

void SeriesWriter::append(const v1::StepMetrics& row) {
  for (const auto& [name, value] : row.scalars()) {
    ScalarRow scalar{row.step(), static_cast<float>(value)};
    name.copy(scalar.name.data(), scalar.name.size() - 1);
    write(scalars_ ? *scalars_ : scalars_.emplace(folder_.scalar_series(), kFlags), scalar);
  }
  Row packed{row.step()};
  packed.values.fill(NAN);
  for (std::size_t column = 0; column < kColumns.size(); ++column) {
    const auto* field = v1::StepMetrics::descriptor()->FindFieldByName(kColumns.at(column));
    const auto* reflection = v1::StepMetrics::GetReflection();
    if (reflection->HasField(row, field))
      packed.values.at(column) = static_cast<float>(reflection->GetDouble(row, field));
  }
  write(file_, packed);
}

std::map<std::string, std::vector<Point>> read_series(const RunFolder& folder,
                                                      std::int64_t buckets) {
  if (!fs::exists(folder.series())) return {};
  const File file(folder.series(), O_RDONLY);
  const std::int64_t steps_each =
      std::max<std::int64_t>(1, (file.size() / std::int64_t{sizeof(Row)} + buckets - 1) / buckets);

  std::array<Extremes, kColumns.size()> columns;
  std::map<std::string, Extremes> all;
  Extremes& all_seconds = all["@seconds"];
  Extremes& all_tokens = all["@tokens"];
  std::int64_t first = 0;
  double seconds = 0;
  double tokens = 0;
  scan<Row>(file, [&](const Row& row) {
    if (first == 0) first = row.step;
    const double taken = row.values[kStepMs] / 1000;
    if (std::isfinite(taken)) seconds += taken;
    if (const double added = taken * row.values[kRate]; std::isfinite(added))
      tokens += std::round(added);
    all_seconds.add((row.step - first) / steps_each, {row.step, seconds});
    all_tokens.add((row.step - first) / steps_each, {row.step, tokens});
    for (std::size_t column = 0; column < kColumns.size(); ++column)
      columns[column].add((row.step - first) / steps_each, {row.step, row.values[column]});
    return true;
  });
  for (std::size_t column = 0; column < kColumns.size(); ++column)
    all[kColumns[column]] = std::move(columns[column]);
  if (fs::exists(folder.scalar_series())) {
    scan<ScalarRow>(File(folder.scalar_series(), O_RDONLY), [&](const ScalarRow& row) {
      const std::string name(row.name.begin(), std::ranges::find(row.name, 0));
      all[as_utf8(name)].add((row.step - first) / steps_each, {row.step, row.value});
      return true;
    });
  }
  std::map<std::string, std::vector<Point>> series;
  for (auto& [name, extremes] : all) {
    if (std::vector<Point> points = extremes.take(); !points.empty())
      series[name] = std::move(points);
  }
  return series;
}

}  // namespace muond
