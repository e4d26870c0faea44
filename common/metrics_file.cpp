#include "common/metrics_file.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "common/json.h"

namespace muond {
namespace {

constexpr std::int64_t kLongestLine = 2048;
constexpr std::string_view kLineStart = R"({"step":)";

// The step of the line with which `text` starts, unless that line is torn.
std::optional<std::int64_t> step_of(std::string_view text) {
  const std::size_t end = text.find('\n');
  if (!text.starts_with(kLineStart) || end == std::string_view::npos) return std::nullopt;
  std::int64_t step = 0;
  std::from_chars(text.data() + kLineStart.size(), text.data() + end, step);
  return step;
}

// The offset at which the whole lines up to `step` end.
std::int64_t offset_after(const File& file, std::int64_t step) {
  std::int64_t low = 0;  // Always the start of a line, with no later step before it.
  std::int64_t high = file.size();
  while (high - low > 2 * kLongestLine) {
    const std::int64_t middle = low + (high - low) / 2;
    const std::string window = file.read_at(middle, 2 * kLongestLine);
    const std::size_t start = window.find('\n') + 1;
    const auto found = start == 0 ? std::nullopt : step_of(std::string_view(window).substr(start));
    if (found && *found <= step) {
      low = middle + static_cast<std::int64_t>(start);
    } else {
      high = middle;
    }
  }
  const std::string window = file.read_at(low, 4 * kLongestLine);
  std::string_view rest = window;
  for (auto found = step_of(rest); found && *found <= step; found = step_of(rest)) {
    rest.remove_prefix(rest.find('\n') + 1);
  }
  return low + static_cast<std::int64_t>(window.size() - rest.size());
}

}  // namespace

void scan_lines(const fs::path& path, std::int64_t after_step,
                const std::function<bool(std::string_view)>& take) {
  if (!fs::exists(path)) return;
  const File file(path, O_RDONLY);
  for (std::int64_t offset = offset_after(file, after_step);;) {
    const std::string window = file.read_at(offset, 32 * kLongestLine);
    std::string_view rest = window;
    for (auto step = step_of(rest); step; step = step_of(rest)) {
      const std::size_t end = rest.find('\n');
      // A restart may have rewritten the file between the search and the read.
      if (*step > after_step && !take(rest.substr(0, end))) return;
      rest.remove_prefix(end + 1);
    }
    if (rest.size() == window.size()) return;
    offset += static_cast<std::int64_t>(window.size() - rest.size());
  }
}

std::vector<v1::StepMetrics> read_metrics(const fs::path& path, std::int64_t after_step,
                                          std::int64_t limit) {
  std::vector<v1::StepMetrics> rows;
  scan_rows<v1::StepMetrics>(path, after_step, [&](const v1::StepMetrics& row) {
    rows.push_back(row);
    return std::ssize(rows) < limit;
  });
  return rows;
}

MetricsWriter::MetricsWriter(const fs::path& path) : file_(path, O_RDWR | O_CREAT | O_APPEND) {}

void MetricsWriter::rewind_to(std::int64_t step) { file_.truncate(offset_after(file_, step)); }

void MetricsWriter::append(const google::protobuf::Message& row) {
  file_.write(to_json(row) + "\n");
}

}  // namespace muond
