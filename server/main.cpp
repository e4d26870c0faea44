// muond: the coordinator.

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "core/base/error.h"
#include "server/daemon.h"
#include "server/schema/key_reference.h"
#include "server/schema/optimizer_tables.h"
#include "server/slurm/batch_job.h"

namespace {

int run(int argc, char** argv) {
  CLI::App app(
      "The coordinator of muond. muonctl starts one on demand; run it yourself for a service.");
  app.set_version_flag("--version", "muond " MUOND_VERSION);
  std::optional<std::string> home;
  std::optional<std::string> config;
  std::optional<double> idle_exit;
  app.add_option("--home", home,
                 "The state folder (default: $MUOND_HOME, or ~/.local/state/muond)");
  app.add_option("--config", config, "The config file (default: muond.yaml in the state folder)");
  app.add_option("--idle-exit", idle_exit,
                 "Leave after this many seconds without a run or a request");
  bool keys = false;
  app.add_flag("--keys", keys, "Print every key of a job and of the config");
  const CLI::Option* tables = app.add_flag("--optimizer-tables")->group("");
  const CLI::Option* ranges = app.add_flag("--key-ranges")->group("");
  bool recover = false;
  app.add_flag("--recover", recover, "Rebuild the database from the run folders, and exit");
  std::pair<std::string, int> batch_job;
  const CLI::Option* in_batch_job = app.add_option("--batch-job", batch_job)->group("");
  app.footer("Example: muond --home /var/lib/muond --config /etc/muond/muond.yaml");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  if (keys) {
    std::cout << muond::key_reference();
    return 0;
  }
  if (*tables || *ranges) {
    std::cout << (*tables ? muond::optimizer_tables() : muond::key_ranges());
    return 0;
  }
  if (*in_batch_job) {
    muond::run_batch_job(muond::RunFolder(batch_job.first), batch_job.second);
    return 1;
  }
  spdlog::set_default_logger(spdlog::stderr_color_mt(
      "muond", muond::environment_variable("NO_COLOR") ? spdlog::color_mode::never
                                                       : spdlog::color_mode::automatic));
  const auto folder = home ? muond::DaemonHome(*home) : muond::DaemonHome::from_environment();
  if (recover) {
    for (const std::string& line : muond::recover(folder)) std::cout << line << "\n";
    return 0;
  }
  muond::run_daemon(folder, {config, idle_exit});
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "muond: " << error.what() << "\n";
    const auto* known = dynamic_cast<const muond::Error*>(&error);
    return known != nullptr && known->kind() == muond::ErrorKind::kInvalid ? 2 : 1;
  }
}
