#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "common/formats/json.h"
#include "core/base/file.h"
#include "muond/v1/run.pb.h"

// A run's metrics, parameter figures and samples are JSON lines in the order of their steps, so a
// step is found by bisection and no index has to be kept in step with the file. A line that fails
// its checksum, or is out of order, is damaged and is passed over.
namespace muond {

// The row as JSON whose last key is its checksum, with the line's end.
[[nodiscard]] std::string line_of(const google::protobuf::Message& row);

// Gets a sentence that names the line.
using DamageReport = std::function<void(const std::string&)>;

// Passes on the whole lines after `after_step` until `take` returns false. `take` may throw
// kDamaged for its line. Safe beside a writer.
void scan_lines(const fs::path& path, std::int64_t after_step,
                const std::function<bool(std::string_view)>& take, const DamageReport& report = {});

template <typename Row>
void scan_rows(const fs::path& path, std::int64_t after_step,
               const std::function<bool(const Row&)>& take, const DamageReport& report = {}) {
  const auto parse = [&](std::string_view line) {
    Row row;
    from_json(line, path.native(), row);
    return take(row);
  };
  scan_lines(path, after_step, parse, report);
}

// Returns up to `limit` of the rows after `after_step`. A missing or repeated step is damage too.
[[nodiscard]] std::vector<v1::StepMetrics> read_metrics(const fs::path& path,
                                                        std::int64_t after_step, std::int64_t limit,
                                                        const DamageReport& report = {});

// Passes on the rows up to `last_step` that were evaluated, and those for which `wants(step)`.
// It parses no others.
void scan_evaluated(const fs::path& path, std::int64_t last_step,
                    const std::function<void(const v1::StepMetrics&)>& take,
                    const std::function<bool(std::int64_t)>& wants = {});

// Nothing if the file lacks it.
[[nodiscard]] std::optional<v1::StepMetrics> row_at(const fs::path& path, std::int64_t step);

// Where the good lines up to some step end, and the step of the last of them.
struct JournalPlace {
  std::int64_t offset = 0;
  std::int64_t step = 0;
};
[[nodiscard]] JournalPlace place_after(const File& file, std::int64_t step);

}  // namespace muond
