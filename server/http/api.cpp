#include "server/http/api.h"

#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <fmt/ranges.h>

#include <deque>
#include <nlohmann/json.hpp>

#include "common/formats/metrics_file.h"
#include "common/formats/series_file.h"
#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/tools/many_runs.h"
#include "server/runs/tools/sweep_ranking.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

constexpr std::int64_t kChartBuckets = 600;
constexpr std::int64_t kMostMeasuredSteps = 80;
constexpr std::size_t kMostParameterRows = 40'000;
constexpr std::int64_t kLogTailBytes = 1 << 15;

// The rows of measured steps that are spread evenly over the run, and always of the last.
std::string parameter_rows(const v1::Run& run) {
  const fs::path path = RunFolder(run.run_dir()).parameter_stats();
  std::vector<std::string> lines;
  std::int64_t last = 0;
  const auto add_step_after = [&](std::int64_t after) {
    std::string start;
    scan_lines(path, std::max(after, last), [&](std::string_view line) {
      if (start.empty()) start = line.substr(0, line.find(',') + 1);
      if (line.starts_with(start)) lines.emplace_back(line);
      return line.starts_with(start);
    });
    if (!start.empty()) last = std::stoll(start.substr(start.find(':') + 1));
  };
  add_step_after(0);
  const auto count =
      std::min<std::int64_t>(kMostMeasuredSteps, kMostParameterRows / (lines.size() + 1));
  for (std::int64_t index = 1; index < count; ++index) add_step_after(run.step() * index / count);
  add_step_after(run.step() - run.job().training().stats_every());
  add_step_after(run.step() - 1);
  return fmt::format("[{}]", fmt::join(lines, ","));
}

// The newest, as many as a page bears.
std::string sample_rows(const RunFolder& folder) {
  constexpr std::size_t kMostBytes = 2 << 20;
  std::deque<std::string> lines;
  std::size_t bytes = 0;
  scan_lines(folder.samples(), 0, [&](std::string_view line) {
    bytes += lines.emplace_front(line).size();
    for (; bytes > kMostBytes; lines.pop_back()) bytes -= lines.back().size();
    return true;
  });
  return fmt::format("[{}]", fmt::join(lines, ","));
}

std::string log_tail(const fs::path& path) {
  if (!fs::exists(path)) return {};
  const File log(path, O_RDONLY);
  return as_utf8(log.read_at(std::max<std::int64_t>(0, log.size() - kLogTailBytes), kLogTailBytes));
}

}  // namespace

std::string answer_api(const std::string& path, const std::string& order,
                       const Supervisor& supervisor, const Explainer& explainer) {
  if (path == "/api/status") return to_json(supervisor.status());
  if (path == "/api/runs") {
    v1::ListRunsRequest request;
    request.set_page_size(kLargestPage);
    request.set_reverse(order.starts_with('-'));
    request.set_sort(order.substr(request.reverse() ? 1 : 0));
    return to_json(list_runs(supervisor, request));
  }
  const std::vector<std::string> parts = absl::StrSplit(path, '/', absl::SkipEmpty());
  if (path.starts_with("/api/sweeps/") && parts.size() == 3)
    return to_json(rank_sweep(parts[2], supervisor));
  if (path.starts_with("/api/runs/") && parts.size() > 3 && parts.size() < 6 &&
      parts[3] == "explain") {
    v1::ExplainRunRequest request;
    request.set_run(as_utf8(parts[2]));
    if (parts.size() == 5) request.set_step(parse_integer(parts[4]).value_or(0));
    return to_json(explainer.explain(request));
  }
  if (path.starts_with("/api/runs/") && (parts.size() == 3 || parts.size() == 4)) {
    const v1::StoredRun record = supervisor.get(parts[2]);
    const v1::Run& run = record.run();
    const RunFolder folder(run.run_dir());
    if (parts.size() == 3) return to_json(in_full(record));
    if (parts[3] == "series") return nlohmann::json(read_series(folder, kChartBuckets)).dump();
    if (parts[3] == "parameters") return parameter_rows(run);
    if (parts[3] == "samples") return sample_rows(folder);
    if (parts[3] == "plan") return read_file(folder.plan());
    if (parts[3] == "log") return nlohmann::json(log_tail(folder.log())).dump();
  }
  fail(ErrorKind::kNotFound, "there is no such page");
}

}  // namespace muond
