#include "client/reports.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <google/protobuf/util/time_util.h>

#include <map>
#include <nlohmann/json.hpp>

#include "client/text.h"
#include "common/formats/experiment.h"
#include "common/formats/json.h"
#include "common/formats/run_words.h"
#include "common/judging/goal.h"
#include "core/base/wording.h"

namespace muond {
namespace {

using Json = nlohmann::ordered_json;
using Rows = std::vector<std::vector<std::string>>;

std::string number(bool is_set, double value) {
  return is_set ? fmt::format("{:.5g}", value) : "-";
}

std::string time_text(google::protobuf::Timestamp time) {
  time.clear_nanos();
  return google::protobuf::util::TimeUtil::ToString(time);
}

std::string section(std::string_view title, const Rows& rows) {
  return rows.empty() ? "" : fmt::format("\n{}:\n{}", title, table(rows, "  "));
}

// Adds a row for each value, under its dotted key as `--set` takes it.
void flatten(const Json& value, const std::string& key, Rows& rows) {
  if (!value.is_object()) {
    rows.push_back({key, value.is_string() ? value.get<std::string>() : value.dump()});
    return;
  }
  for (const auto& entry : value.items()) {
    flatten(entry.value(), key.empty() ? entry.key() : key + "." + entry.key(), rows);
  }
}

// A row's fields, with the named ones of a task's scalars in place of their map.
Json columns_of(const google::protobuf::Message& row, const std::set<std::string>& scalars) {
  Json fields = Json::parse(to_json(row));
  const Json logged = fields.value("scalars", Json::object());
  fields.erase("scalars");
  for (const std::string& name : scalars) fields[name] = logged.value(name, Json());
  return fields;
}

Rows summary(const v1::Run& run) {
  Rows rows;
  const auto add = [&](const char* name, const std::string& value) {
    if (!value.empty() && value != "-") rows.push_back({name, value});
  };
  add("id", run.id());
  add("name", run.name());
  add("sweep", run.sweep().id());
  add("state", v1::Run::State_Name(run.state()));
  add("waiting_reason", run.waiting_reason());
  add("error", run.error());
  add("step", fmt::format("{} of {}", run.step(), run.steps()));
  add("loss", number(run.has_loss(), run.loss()));
  add("val_loss", number(run.has_val_loss(), run.val_loss()));
  for (const auto& [name, value] :
       std::map<std::string, double>(run.scalars().begin(), run.scalars().end()))
    add(name.c_str(), number(true, value));
  if (const v1::Standing& best = run.best(); run.has_best())
    add("best", fmt::format("{} {:.5g} at step {}", best.metric(), best.score(), best.step()));
  if (run.state() == v1::Run::succeeded && run.step() < run.steps()) {
    add("stopped early",
        fmt::format("no new best in {}", counted(run.best().evaluations_since(), "evaluation")));
  }
  add("lr_muon", number(run.has_lr_muon(), run.lr_muon()));
  add("lr_adamw", number(run.has_lr_adamw(), run.lr_adamw()));
  add("tokens_per_second", number(run.has_tokens_per_second(), run.tokens_per_second()));
  add("time left", run.has_seconds_left() ? duration_text(run.seconds_left()) : "");
  add("skipped_steps", run.skipped_steps() > 0 ? std::to_string(run.skipped_steps()) : "");
  add("fingerprint", run.fingerprint());
  for (const v1::BackupState& backup : run.backups()) {
    std::string safe = backup.has_copied_at() ? "no checkpoint yet" : "nothing yet";
    if (backup.has_step()) safe = fmt::format("step {} is safe", backup.step());
    add("backup", fmt::format("{} in {}", safe, backup.url()));
  }
  for (const v1::TrackerState& tracker : run.trackers()) {
    add(tracker.name().c_str(),
        tracker.url().empty() ? "nothing yet"
                              : fmt::format("up to step {} in {}", tracker.step(), tracker.url()));
  }
  add("restarts", std::to_string(run.restarts()));
  add("slurm_job", run.has_slurm_job() ? std::to_string(run.slurm_job()) : "");
  add("run_dir", run.run_dir());
  add("created_at", time_text(run.created_at()));
  add("ended_at", run.has_ended_at() ? time_text(run.ended_at()) : "");
  if (const v1::Environment& where = run.environment(); run.has_environment()) {
    add("environment",
        fmt::format(
            "{} ({}{}), {} per rank, {}; ns_precision auto is {}", where.device(),
            where.processor(), where.kernels().empty() ? "" : ", " + where.kernels() + " kernels",
            counted(where.threads_per_rank(), "thread"), where.build(), where.auto_ns_precision()));
  }
  if (run.has_forked_from()) {
    add("forked_from",
        fmt::format("{} at step {}", run.forked_from().run(), run.forked_from().step()));
    for (const std::string& line : run.forked_from().kept()) add("", line);
  }
  return rows;
}

std::vector<std::string> cells(const v1::Checkpoint& checkpoint) {
  return {fmt::format("step {}", checkpoint.step()), checkpoint.fingerprint(),
          checkpoint.problem().empty() ? checkpoint.path() : "damaged: " + checkpoint.problem()};
}

std::string note_on(const v1::Run& run) {
  std::string note = run.waiting_reason() + run.error();
  if (!run.diverged() || !note.empty()) return note;
  const auto told = std::ranges::find_if(run.warnings(), [](const std::string& warning) {
    return warning.starts_with(kDivergedWarning);
  });
  return told == run.warnings().end() ? "diverged" : *told;
}

std::string texts_of(const google::protobuf::RepeatedPtrField<v1::TextSamples::Text>& texts) {
  std::string all;
  for (const v1::TextSamples::Text& text : texts)
    all += "> " + printable(text.name()) + "\n" + printable_lines(text.text());
  return all;
}

std::string slots_text(const v1::Slots& slots) {
  return fmt::format("{} of {} CPU slots and {} of {} GPUs in use", slots.cpus_in_use(),
                     slots.cpus(), slots.gpus_in_use(), slots.gpus());
}

}  // namespace

std::string report(const v1::Run& run) {
  Rows warnings;
  for (const std::string& warning : run.warnings()) warnings.push_back({warning});
  Rows workers;
  for (const v1::Worker& worker : run.workers()) {
    workers.push_back(
        {fmt::format("rank {}", worker.rank()), worker.host(), fmt::format("pid {}", worker.pid()),
         counted(worker.threads(), "thread"),
         with_prefix(static_cast<double>(worker.state_bytes())) + "B of state",
         with_prefix(static_cast<double>(worker.peak_memory_bytes())) + "B at its peak"});
    if (worker.has_peak_gpu_memory_bytes())
      workers.back().push_back(with_prefix(static_cast<double>(worker.peak_gpu_memory_bytes())) +
                               "B on its GPU");
  }
  Rows checkpoints;
  for (const v1::Checkpoint& checkpoint : run.checkpoints()) {
    checkpoints.push_back(cells(checkpoint));
    if (!checkpoint.has_score()) continue;
    checkpoints.back().push_back(fmt::format("{} {:.5g}{}", Goal(run.job()).metric(),
                                             checkpoint.score(),
                                             checkpoint.is_best() ? ", the best" : ""));
  }
  std::string samples;
  for (const v1::TextSamples& row : run.samples()) samples += "\n" + report(row);
  const std::string traceback =
      run.traceback().empty() ? "" : "\n" + printable_lines(run.traceback());
  return table(summary(run)) + traceback + section("warnings", warnings) +
         section("workers", workers) + section("checkpoints", checkpoints) + samples +
         section("job", settings_of(run.job()));
}

std::string report(const v1::ListRunsResponse& list, const std::string& sort) {
  Rows rows{{"ID", "NAME", "STATE", "STEP", "LOSS", "VAL_LOSS", "PEAK_LR_MUON", "PEAK_LR_ADAMW",
             "CREATED", "NOTE"}};
  const bool shows_best =
      std::ranges::any_of(list.runs(), [](const v1::Run& run) { return run.best().is_result(); });
  const bool shows_sorted = std::ranges::any_of(list.runs(), [&](const v1::Run& run) {
    return run.scalars().contains(sort) && run.best().metric() != sort;
  });
  const auto add_cell = [&](const std::string& text) {
    constexpr int kColumn = 6;
    rows.back().insert(rows.back().begin() + kColumn, text);
  };
  if (shows_best) add_cell("BEST");
  if (shows_sorted) add_cell(sort);
  for (const v1::Run& run : list.runs()) {
    rows.push_back({run.id(), fmt::format("{:.200}", run.name()), v1::Run::State_Name(run.state()),
                    fmt::format("{}/{}", run.step(), run.steps()),
                    number(run.has_loss(), run.loss()), number(run.has_val_loss(), run.val_loss()),
                    number(run.has_peak_lr_muon(), run.peak_lr_muon()),
                    number(run.has_peak_lr_adamw(), run.peak_lr_adamw()),
                    time_text(run.created_at()), fmt::format("{:.100}", note_on(run))});
    const v1::Standing& best = run.best();
    if (shows_best)
      add_cell(run.has_best() ? fmt::format("{}={:.5g}", best.metric(), best.score()) : "-");
    const auto sorted = run.scalars().find(sort);
    if (shows_sorted) add_cell(sorted == run.scalars().end() ? "-" : number(true, sorted->second));
  }
  return table(rows) + (list.next_page_token().empty() ? "" : "... `--all` shows the rest\n");
}

std::string report(const v1::DaemonStatus& status) {
  Rows rows{{"pid", std::to_string(status.pid())},
            {"version", status.version()},
            {"home", status.home()},
            {"dashboard_url", status.dashboard_url()},
            {"slots", status.launcher() == "slurm" ? "Slurm's" : slots_text(status.slots())}};
  if (status.gpus_are_simulated()) rows.push_back({"gpus", "simulated, and no real ones"});
  if (!status.tcp_address().empty()) rows.push_back({"tcp_address", status.tcp_address()});
  Rows hosts;
  for (const v1::HostStatus& host : status.hosts()) {
    hosts.push_back(
        {host.name(), host.reachable() ? "answers" : "does not answer", slots_text(host.slots())});
  }
  Rows runs;
  for (const v1::Run& run : status.live_runs()) {
    runs.push_back({run.id(), run.name(), v1::Run::State_Name(run.state()),
                    fmt::format("{} of {}", counted(run.workers_size(), "rank"),
                                counted(run.environment().threads_per_rank(), "thread"))});
  }
  return table(rows) + section("hosts", hosts) + section("live runs", runs);
}

std::string report(const v1::Evaluation& found) {
  Rows rows{{"step", std::to_string(found.step())},
            {"val_loss", found.has_val_loss() ? number(true, found.val_loss()) : "not finite"},
            {"targets", fmt::format("{}", found.targets())}};
  if (found.targets() == 0) rows.resize(1);
  for (const auto& [name, value] :
       std::map<std::string, double>(found.scalars().begin(), found.scalars().end()))
    rows.push_back({name, number(true, value)});
  return table(rows) + texts_of(found.samples());
}

std::string report(const v1::TextSamples& row) {
  return fmt::format("samples of step {}:\n{}", row.step(), texts_of(row.texts()));
}

std::string report(const v1::Checkpoint& checkpoint) { return table({cells(checkpoint)}); }

std::string report(const v1::VerifyRunResponse& verified) {
  Rows rows;
  for (const v1::Checkpoint& checkpoint : verified.checkpoints()) {
    rows.push_back(cells(checkpoint));
    if (checkpoint.problem().empty()) rows.back().back() = "good";
  }
  return rows.empty() ? "there is no checkpoint\n" : table(rows);
}

std::string csv_header(const google::protobuf::Message& row, const std::set<std::string>& scalars) {
  const Json fields = columns_of(row, scalars);
  std::vector<std::string> names;
  for (const auto& entry : fields.items()) names.push_back(entry.key());
  return fmt::format("{}\n", fmt::join(names, ","));
}

std::string csv_row(const google::protobuf::Message& row, const std::set<std::string>& scalars) {
  std::vector<std::string> cells;
  for (const Json& value : columns_of(row, scalars)) {
    if (!value.is_string()) {
      cells.push_back(value.is_null() ? "" : value.dump());
      continue;
    }
    const std::string text = printable(value.get<std::string>());
    std::string& cell = cells.emplace_back(text.find_first_of("=+-@ ") == 0 ? "\"'" : "\"");
    for (const char c : text) cell.append(c == '"' ? 2 : 1, c);
    cell += '"';
  }
  return fmt::format("{}\n", fmt::join(cells, ","));
}

Rows settings_of(const v1::Job& job) {
  Rows rows;
  flatten(Json::parse(to_json(job)), "", rows);
  return rows;
}

}  // namespace muond
