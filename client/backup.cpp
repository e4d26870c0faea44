// muonctl backup and restore.

#include "client/printing.h"
#include "client/requests.h"
#include "common/formats/urls.h"
#include "common/process/python_command.h"
#include "core/base/fail.h"
#include "core/base/wording.h"

namespace muond::commands {
namespace {

std::string place_of(const Arguments& arguments) {
  const std::string place = without_file_scheme(arguments.path);
  return checked(place.empty() || is_url(place) ? place : fs::absolute(place).string(), "URL");
}

template <typename Response>
int tell_failures(const Response& response) {
  for (const std::string& failure : response.failures())
    std::cerr << "muonctl: " + printable(failure) + "\n";
  return response.failures().empty() ? 0 : 1;
}

// A run that was to pause at some step still does.
void resume_all(Connection& daemon, v1::RestoreResponse& done) {
  for (const std::string& id : done.were_live()) {
    const v1::Run run = daemon.call(&Stub::GetRun, about(id));
    auto request = about<v1::ResumeRunRequest>(id);
    *request.mutable_overrides() = overrides_of({});
    if (run.has_until_step()) request.set_until_step(std::max(run.until_step(), run.step()));
    try {
      call_showing_progress(daemon, &Stub::ResumeRun, request);
      std::cerr << fmt::format("resumed {} from step {}\n", id, run.step());
    } catch (const Error& error) {
      done.add_failures(fmt::format("run {} was not resumed: {}", id, error.what()));
    }
  }
}

}  // namespace

int backup(const Arguments& arguments) {
  v1::BackupRequest request;
  request.set_folder(place_of(arguments));
  request.set_without_data(arguments.without_data);
  request.set_prune(arguments.prune);
  Connection daemon;
  const v1::BackupResponse done = call_showing_progress(daemon, &Stub::Backup, request);
  warn(done);
  std::cerr << fmt::format("copied {}, of which {}B were new\n", counted(done.runs(), "run"),
                           with_prefix(static_cast<double>(done.copied_bytes())));
  if (arguments.prune) std::cerr << fmt::format("removed {}\n", counted(done.pruned_runs(), "run"));
  arguments.json ? print_json(to_json(done, 2))
                 : void(std::cout << printable(done.folder()) << "\n");
  return tell_failures(done);
}

int restore(const Arguments& arguments) {
  v1::RestoreRequest request;
  request.set_url(place_of(arguments));
  for (const std::string& run : arguments.runs) request.add_runs(checked(run, "--run"));
  request.set_without_data(arguments.without_data);
  request.set_python(python_on_path());
  Connection daemon;
  v1::RestoreResponse done = call_showing_progress(daemon, &Stub::Restore, request);
  warn(done);
  if (const std::vector files(done.put_back().begin(), done.put_back().end()); !files.empty())
    std::cerr << "put back " + printable(first_few(files, 5)) + "\n";
  std::cerr << fmt::format("restored {}{}\n", counted(done.runs_size(), "run"),
                           done.present().empty()
                               ? ""
                               : fmt::format(", and left {} that were here", done.present_size()));
  if (arguments.resume) {
    resume_all(daemon, done);
  } else if (!done.were_live().empty()) {
    std::cerr << fmt::format("{} had been live, and will go on with `--resume`\n",
                             counted(done.were_live_size(), "run"));
  }
  if (arguments.json) print_json(to_json(done, 2));
  for (const v1::Run& run : done.runs()) {
    if (!arguments.json) std::cout << run.id() << "\n";
  }
  return tell_failures(done);
}

}  // namespace muond::commands
