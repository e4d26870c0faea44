#include "client/requests.h"

#include <iostream>

#include "client/progress_bar.h"
#include "common/process/python_command.h"
#include "common/process/secrets.h"
#include "core/base/fail.h"

namespace muond::commands {

std::string checked(const std::string& text, std::string_view what) {
  if (as_utf8(text) != text) fail(ErrorKind::kInvalid, "{} {} is not UTF-8 text", what, text);
  return text;
}

v1::Overrides overrides_of(const Arguments& arguments) {
  v1::Overrides overrides;
  for (const std::string& assignment : arguments.set)
    overrides.add_set(checked(assignment, "--set"));
  overrides.set_directory(checked(fs::current_path(), "the folder"));
  overrides.set_python(python_on_path());
  return overrides;
}

v1::JobSource job_of(const Arguments& arguments) {
  v1::JobSource source;
  const bool is_piped = arguments.path == "-";
  source.set_yaml(read_settings_text(is_piped ? "/dev/stdin" : arguments.path));
  source.set_path(checked(fs::absolute(is_piped ? "stdin" : arguments.path), "the path"));
  *source.mutable_overrides() = overrides_of(arguments);
  source.set_python(python_on_path());
  return source;
}

std::string request_id_of(const Arguments& arguments) {
  return arguments.request_id.empty() ? random_hex(16)
                                      : checked(arguments.request_id, "--request-id");
}

std::optional<std::int64_t> step_of(Connection& daemon, const Arguments& arguments) {
  if (!arguments.best) return arguments.step;
  const v1::Run run = daemon.call(&Stub::GetRun, about(arguments.run));
  const v1::Training& training = run.job().training();
  for (const v1::Checkpoint& saved : run.checkpoints()) {
    if (!saved.is_best()) continue;
    if (training.has_ema() && training.best().metric().ends_with("_ema") && !arguments.ema) {
      std::cerr << "warning: the best checkpoint is chosen by the average of the weights, which "
                   "`export` and `eval` take only with --ema\n";
    }
    return saved.step();
  }
  fail(ErrorKind::kRefused, "no checkpoint of run {} has a {}", run.id(),
       training.has_best() ? training.best().metric() : "validation loss");
}

v1::Run follow(Connection& daemon, const std::string& id,
               const std::function<void(const v1::Run&)>& on_change) {
  v1::Run last;
  daemon.stream(&Stub::WatchRun, about(id), [&](const v1::Run& run) { on_change(last = run); });
  return last;
}

v1::Run follow_with_bar(Connection& daemon, const std::string& id) {
  constexpr std::int64_t kEarlierPoints = 70;
  ProgressBar bar;
  const std::int64_t done = bar.has_curve() ? daemon.call(&Stub::GetRun, about(id)).step() : 0;
  for (std::int64_t step = 0; step < done; step += 1 + done / kEarlierPoints) {
    for (const v1::StepMetrics& row : rows_after(daemon, id, step, 1)) {
      if (row.has_loss()) bar.add_loss(row.step(), row.loss());
    }
  }
  v1::Run last = follow(daemon, id, [&](const v1::Run& run) { bar.show(run); });
  bar.finish(last);
  return last;
}

std::vector<v1::StepMetrics> rows_after(Connection& daemon, const std::string& id,
                                        std::int64_t step, std::int64_t limit) {
  auto request = about<v1::ReadMetricsRequest>(id);
  request.set_after_step(step);
  request.set_limit(limit);
  std::vector<v1::StepMetrics> rows;
  daemon.stream(
      &Stub::ReadMetrics, request,
      [&](const v1::MetricsPage& page) {
        rows.insert(rows.end(), page.rows().begin(), page.rows().end());
      },
      [&] { rows.clear(); });
  return rows;
}

}  // namespace muond::commands
