#include "common/formats/metrics_file.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <deque>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/base/fail.h"
#include "core/base/hash.h"

namespace muond {
namespace {

constexpr std::int64_t kReadBytes = 16384;
constexpr std::string_view kLineStart = R"({"step":)";
constexpr std::string_view kChecksumStart = R"(,"checksum":")";

// `fields` is a row without its last brace.
std::string with_checksum(std::string_view fields) {
  return fmt::format(R"({}{}{:08x}"}})", fields, kChecksumStart,
                     static_cast<std::uint32_t>(hash64(fields, 0)));
}

// Takes the checksum out of a line that passes it. Releases up to 0.2.0 wrote none.
bool passes_checksum(std::string& line) {
  const std::size_t start = line.rfind(kChecksumStart);
  if (start == std::string::npos) return nlohmann::json::accept(line);
  if (line != with_checksum(std::string_view(line).substr(0, start))) return false;
  line.replace(start, std::string::npos, "}");
  return true;
}

// Of a line that has kLineStart.
std::int64_t step_of(std::string_view line) {
  std::int64_t step = 0;
  std::from_chars(line.data() + kLineStart.size(), line.data() + line.size(), step);
  return step;
}

struct Line {
  std::int64_t offset = 0;
  std::int64_t end = 0;
  std::string text;
  // Absent if the line is no row.
  std::optional<std::int64_t> step;
  // The line is a row, and is in order.
  bool is_good = false;
};

// Cuts a file into lines, and leaves out a last one that is not whole.
class LineReader {
 public:
  LineReader(const File& file, std::int64_t offset) : file_(file), offset_(offset) {}

  std::optional<Line> next() {
    std::size_t length = 0;
    while ((length = first_length()) == std::string::npos) {
      const std::string more =
          file_.read_at(offset_ + std::ssize(buffer_), std::max(kReadBytes, std::ssize(buffer_)));
      if (more.empty()) return std::nullopt;
      buffer_ += more;
    }
    Line line{offset_, offset_ + static_cast<std::int64_t>(length), buffer_.substr(0, length)};
    buffer_.erase(0, length);
    offset_ = line.end;
    if (line.text.ends_with('\n')) line.text.pop_back();
    if (line.text.starts_with(kLineStart) && passes_checksum(line.text))
      line.step = step_of(line.text);
    return line;
  }

 private:
  // The next line's start also ends a line, so that a damaged line end costs one record, not two.
  [[nodiscard]] std::size_t first_length() const {
    const std::size_t end = buffer_.find('\n');
    const std::size_t start = std::string_view(buffer_).substr(0, end).find(kLineStart, 1);
    return start != std::string::npos || end == std::string::npos ? start : end + 1;
  }

  const File& file_;
  std::int64_t offset_;
  std::string buffer_;
};

// The start of a line that has no good line of a step beyond `step` before it, and few after it.
std::int64_t bisect(const File& file, std::int64_t step) {
  std::int64_t low = 0;
  for (std::int64_t high = file.size(); high - low > kReadBytes;) {
    const std::int64_t middle = low + (high - low) / 2;
    // The median of three lines decides, since one of them may have a damaged step.
    std::vector<std::pair<std::int64_t, std::int64_t>> found;
    LineReader reader(file, middle);
    for (std::optional<Line> line; found.size() < 3 && (line = reader.next());) {
      if (line->step) found.emplace_back(*line->step, line->offset);
    }
    std::ranges::sort(found);
    if (found.size() == 3 && found[1].first <= step) {
      low = found[1].second;
    } else {
      high = middle;
    }
  }
  return low;
}

// Visits the lines from a little before those after `step`, until `visit` returns false. A row is
// in order if it is not before the last good one, nor after most of the next few.
void walk(const File& file, std::int64_t step, const std::function<bool(const Line&)>& visit) {
  constexpr std::size_t kWitnesses = 5;
  constexpr std::size_t kLinesAhead = 16;
  LineReader reader(file, bisect(file, step));
  std::deque<Line> lines;
  std::vector<std::int64_t> later;
  for (std::int64_t previous = 0;; lines.pop_front()) {
    for (std::optional<Line> line; lines.size() <= kLinesAhead && (line = reader.next());)
      lines.push_back(std::move(*line));
    if (lines.empty()) return;
    later.clear();
    for (auto next = lines.begin() + 1; next != lines.end() && later.size() < kWitnesses; ++next) {
      if (const std::int64_t its_step = next->step.value_or(-1); its_step >= previous)
        later.push_back(its_step);
    }
    std::ranges::sort(later);
    Line& line = lines.front();
    const std::int64_t its_step = line.step.value_or(-1);
    line.is_good = its_step >= previous && (later.empty() || its_step <= later[later.size() / 2]);
    if (line.is_good) previous = its_step;
    if (!visit(line)) return;
  }
}

// Numbers lines, given in the order of their offsets.
class LineCounter {
 public:
  explicit LineCounter(const File& file) : file_(file) {}

  std::int64_t number_at(std::int64_t offset) {
    while (offset_ < offset) {
      const std::int64_t count = std::min(64 * kReadBytes, offset - offset_);
      number_ += std::ranges::count(file_.read_at(offset_, count), '\n');
      offset_ += count;
    }
    return number_;
  }

 private:
  const File& file_;
  std::int64_t offset_ = 0;
  std::int64_t number_ = 1;
};

}  // namespace

std::string line_of(const google::protobuf::Message& row) {
  std::string fields = to_json(row);
  fields.pop_back();
  return with_checksum(fields) + "\n";
}

JournalPlace place_after(const File& file, std::int64_t step) {
  JournalPlace place;
  walk(file, step, [&](const Line& line) {
    // The scan goes on to the end, so that no damage can hide rows that must stay.
    const std::int64_t its_step = line.step.value_or(INT64_MAX);
    if (line.step && its_step <= step && (line.is_good || its_step > place.step))
      place = {line.end, its_step};
    return true;
  });
  return place;
}

void scan_lines(const fs::path& path, std::int64_t after_step,
                const std::function<bool(std::string_view)>& take, const DamageReport& report) {
  if (!fs::exists(path)) return;
  const File file(path, O_RDONLY);
  LineCounter counter(file);
  // A damaged line is reported once it is known to lie after `after_step`.
  std::vector<std::int64_t> damaged;
  const auto report_damage = [&] {
    for (const std::int64_t offset : std::exchange(damaged, {})) {
      if (report)
        report(fmt::format("line {} of {} is damaged", counter.number_at(offset), path.string()));
    }
  };
  walk(file, after_step, [&](const Line& line) {
    if (line.is_good && line.step <= after_step) {
      damaged.clear();
      return true;
    }
    try {
      if (line.is_good) {
        report_damage();
        return take(line.text);
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kDamaged) throw;
    }
    damaged.push_back(line.offset);
    return true;
  });
  report_damage();
}

std::vector<v1::StepMetrics> read_metrics(const fs::path& path, std::int64_t after_step,
                                          std::int64_t limit, const DamageReport& report) {
  std::vector<v1::StepMetrics> rows;
  bool has_reported = false;
  const auto note = [&](const std::string& damage) {
    if (report) report(damage);
    has_reported = true;
  };
  const auto take = [&](const v1::StepMetrics& row) {
    const std::int64_t last = rows.empty() ? row.step() - 1 : rows.back().step();
    if (!std::exchange(has_reported, false) && row.step() != last + 1 && report)
      report(fmt::format("in {}, step {} follows step {}", path.string(), row.step(), last));
    if (row.step() == last) rows.pop_back();
    rows.push_back(row);
    return std::ssize(rows) < limit;
  };
  scan_rows<v1::StepMetrics>(path, after_step, take, note);
  return rows;
}

void scan_evaluated(const fs::path& path, std::int64_t last_step,
                    const std::function<void(const v1::StepMetrics&)>& take,
                    const std::function<bool(std::int64_t)>& wants) {
  scan_lines(path, 0, [&](std::string_view line) {
    const std::int64_t step = step_of(line);
    if (step > last_step) return false;
    const bool is_evaluated =
        line.find(R"("val_loss":null)") == std::string_view::npos ||
        line.find(R"("val_)", line.find(R"("scalars":)")) < line.rfind(R"("val_loss_ema":)");
    if (!is_evaluated && !(wants && wants(step))) return true;
    v1::StepMetrics row;
    from_json(line, path.native(), row);
    take(row);
    return true;
  });
}

std::optional<v1::StepMetrics> row_at(const fs::path& path, std::int64_t step) {
  for (v1::StepMetrics& row : read_metrics(path, step - 1, 1)) {
    if (row.step() == step) return std::move(row);
  }
  return std::nullopt;
}

}  // namespace muond
