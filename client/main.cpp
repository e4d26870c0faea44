// muonctl: the command line.

#include <CLI/CLI.hpp>
#include <iostream>

#include "client/commands.h"
#include "client/completion.h"
#include "client/text.h"
#include "common/formats/run_words.h"
#include "core/base/error.h"

namespace muond {
namespace {

constexpr const char* kFooter = R"(Start with:
  muonctl init --data my.txt
  muonctl submit job.yaml --wait

A RUN is a run's id, the start of one, or a name that only one run has. Exit status:
0 done, 1 the run or request failed, 2 bad usage or a bad job.

Environment:
  MUOND_HOME      The state folder, where a daemon is started on demand
  MUOND_ADDRESS   HOST:PORT of another daemon, with MUOND_TOKEN or MUOND_TOKEN_FILE,
                  and MUOND_TLS_CA for a certificate that the system does not trust)";

// Declares one command's arguments.
class CommandLine {
 public:
  CommandLine(CLI::App& command, Arguments& arguments) : command_(command), arguments_(arguments) {}

  template <typename Value>
  CommandLine& option(const std::string& name, Value& value, const std::string& help) {
    CLI::Option* added = command_.add_option(name, value, help);
    added->required(!name.starts_with('-'))->allow_extra_args(false);
    if constexpr (std::is_convertible_v<std::int64_t, Value>) {
      // Drops leading zeros, or a step pasted from a checkpoint's name would be read as octal.
      added->transform([](const std::string& text) {
        return text.substr(std::min(text.find_first_not_of('0'), text.size() - 1));
      });
    }
    return *this;
  }
  CommandLine& flag(const std::string& name, bool& value, const std::string& help) {
    command_.add_flag(name, value, help);
    return *this;
  }

  CommandLine& run() {
    return option("RUN", arguments_.run, "The run's id, its start, or the run's name");
  }
  CommandLine& runs() {
    command_.add_option("RUN", arguments_.runs, "Ids, their starts, or names");
    return option("--label", arguments_.labels, "The runs with this NAME=VALUE; repeatable").json();
  }
  CommandLine& job() {
    return option("JOB", arguments_.path, "A job file, or - for standard input");
  }
  CommandLine& place() {
    command_.add_option("URL", arguments_.path,
                        "A store, or a folder on the daemon's host. Default: its backup.to");
    return flag("--without-data", arguments_.without_data, "Leave out data and base models").json();
  }
  CommandLine& set() {
    return option("--set", arguments_.set, "KEY=VALUE on top of the job; repeatable");
  }
  CommandLine& step() {
    option("--step", arguments_.step, "Default: the newest good checkpoint");
    command_.add_flag("--best", arguments_.best, "The best checkpoint by training.best")
        ->excludes("--step");
    return *this;
  }
  CommandLine& ema() {
    return flag("--ema", arguments_.ema, "Take the average that training.ema keeps");
  }
  CommandLine& json() { return flag("--json", arguments_.json, "Print JSON"); }
  CommandLine& follow() {
    return flag("-f,--follow", arguments_.follow, "Go on until the run stops");
  }
  CommandLine& request_id() {
    return option("--request-id", arguments_.request_id,
                  "A repeat with this id gives the same run");
  }
  CommandLine& launch() {
    return set()
        .option("--until", arguments_.until, "Pause at this step")
        .flag("--wait", arguments_.wait, "Show progress until the run ends or pauses")
        .json();
  }

 private:
  CLI::App& command_;
  Arguments& arguments_;
};

std::string unless_validation_scalar(const std::string& name) {
  return name.starts_with("val_") ? "" : "is no scalar of the validation";
}

int run(int argc, char** argv) {
  CLI::App app("Trains with Muon + AdamW through the muond daemon.", "muonctl");
  app.set_version_flag("--version", "muonctl " MUOND_VERSION);
  app.require_subcommand(0, 1);
  Arguments a;
  int (*chosen)(const Arguments&) = nullptr;
  const auto add = [&](const char* name, int (*action)(const Arguments&), const char* help,
                       const std::string& example) {
    CLI::App& command = *app.add_subcommand(name, help);
    command.footer(std::string("Example: muonctl ") + name + " " + example);
    command.callback([&chosen, action] { chosen = action; });
    return CommandLine(command, a);
  };

  add("init", commands::init, "Write a commented starter job", "first.yaml --data my.txt")
      .option("--data", a.data, "The text or the conversations to train on")
      .option("--from", a.from, "A Hugging Face folder or an OWNER/NAME on the Hub, to fine-tune")
      .option("--tokenizer", a.tokenizer,
              "Instead of the model's own, which may have no chat template")
      .flag("--full", a.full, "All weights under AdamW, instead of LoRA under Muon");
  app.get_subcommand("init")->add_option("JOB", a.path, "Default: job.yaml. It must not exist");
  add("submit", commands::submit, "Queue a job, and print the run's id",
      "job.yaml --set training.muon.lr=0.01 --wait")
      .job()
      .launch()
      .request_id();
  add("run", commands::run_here,
      "Train a job on one rank in this terminal, to debug it; nothing is kept",
      "job.yaml --set training.steps=5")
      .job()
      .set();
  add("resume", commands::resume, "Go on with the same experiment from its newest good checkpoint",
      "3fa9 --set resources.ranks=4")
      .run()
      .launch();
  add("fork", commands::fork, "Start a new run from a checkpoint, with other settings",
      "3fa9 --step 200 --set training.steps=1000")
      .run()
      .step()
      .launch()
      .request_id();
  add("plan", commands::plan, "Show routes, and state, work and traffic per rank, without training",
      "job.yaml --set resources.ranks=64 --ranks-per-host 8")
      .job()
      .set()
      .option("--ranks-per-host", a.ranks_per_host,
              "Default: as the daemon's hosts would take them")
      .flag("--all", a.all, "A row for each parameter, also of layers that repeat")
      .json();
  add("list", commands::list, "List the newest runs", "--state running --label scope=vision")
      .option("--state", a.state, "Only runs in this state")
      .option("--label", a.labels, "Only runs with this NAME=VALUE; repeatable")
      .flag("--all", a.all, "Not only the first 100")
      .flag("--reverse", a.reverse, "The other way round")
      .json();
  app.get_subcommand("list")
      ->add_option("--sort", a.sort, "The lowest or the best first. Default: the newest first")
      ->transform(CLI::IsMember(std::vector<std::string>(kRunOrders.begin(), kRunOrders.end()),
                                CLI::ignore_case) |
                  CLI::Validator(unless_validation_scalar, "val_NAME"));
  add("inspect", commands::inspect, "Show a run, with its resolved job", "3fa9 --json")
      .run()
      .json();
  add("watch", commands::watch, "Show progress until the run ends or pauses; Ctrl-C only detaches",
      "3fa9")
      .run()
      .json();
  add("wait", commands::wait, "Wait until the run ends or pauses, and print its state", "3fa9")
      .run()
      .json();
  add("metrics", commands::metrics, "Print a row per step", "3fa9 --format csv > steps.csv")
      .run()
      .option("--after", a.after, "Only the steps after this one")
      .option("--limit", a.limit, "At most this many rows")
      .flag("--parameters", a.parameters, "A row per parameter and measured step instead")
      .flag("--samples", a.samples, "The texts of each evaluation instead")
      .follow()
      .json();
  CLI::App& metrics = *app.get_subcommand("metrics");
  metrics.add_option("--format", a.format, "Default: jsonl")
      ->transform(CLI::IsMember({"jsonl", "csv"}, CLI::ignore_case))
      ->excludes("--json");
  metrics.get_option("--parameters")->excludes("--follow");
  metrics.get_option("--samples")->excludes("--follow", "--format", "--parameters");
  add("explain", commands::explain, "Say what went wrong in a run, or what a step trained on",
      "3fa9 --step 412 --recompute")
      .run()
      .option("--step", a.step, "List this step's samples. Default: diagnose the whole run")
      .flag("--recompute", a.recompute,
            "Train up to that step again, for each sample's loss and the largest updates")
      .flag("--all", a.all, "Each sample's whole text")
      .json();
  add("logs", commands::logs, "Print what the workers printed", "3fa9 --follow")
      .run()
      .follow()
      .json();
  add("pause", commands::pause, "Save and stop, to be resumed later", "3fa9 77c1").runs();
  add("cancel", commands::cancel, "Stop at once, without saving", "--label sweep=5d41b0c2").runs();
  add("checkpoint", commands::checkpoint, "Save now, and go on training", "3fa9").run().json();
  add("verify", commands::verify, "Read every checkpoint against its checksums", "3fa9")
      .run()
      .json();
  add("export", commands::export_model, "Write the weights as a folder that transformers loads",
      "3fa9 my-model")
      .run()
      .option("FOLDER", a.path, "Made if it is missing")
      .step()
      .ema()
      .flag("--adapter", a.adapter, "Only LoRA's adapters, as peft loads them")
      .flag("--force", a.force, "Also into a folder with files that no export wrote")
      .option("--base", a.base, "Where a LoRA run's model.from is now, if it has moved");
  CLI::App& exporting = *app.get_subcommand("export");
  exporting.add_option("--dtype", a.dtype, "Default: fp32")
      ->transform(CLI::IsMember({"fp32", "bf16", "fp16"}, CLI::ignore_case));
  exporting.add_option("--max-shard-size", a.max_shard_bytes, "Such as 5GB. Default: one file")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  add("eval", commands::evaluate, "Score a checkpoint; --step 0 is the model before training",
      "3fa9 --step 0 --set data.validation=other.jsonl")
      .run()
      .step()
      .ema()
      .set()
      .json();
  add("delete", commands::remove, "Remove runs that are not live, with their checkpoints", "3fa9")
      .runs();
  add("backup", commands::backup, "Copy what is new of every run and its data, while runs train on",
      "s3://bucket/muond")
      .place()
      .flag("--prune", a.prune, "Remove from it the runs that were deleted here");
  add("restore", commands::restore, "Bring back the runs of a backup that are not here",
      "s3://bucket/muond --resume")
      .place()
      .option("--run", a.runs, "Only this id or name; repeatable")
      .flag("--resume", a.resume, "Go on with those that were live");
  add("report", commands::report_run, "Send a run to a tracker, also one that has ended",
      "3fa9 --to mlflow")
      .run()
      .option("--to", a.trackers, "mlflow or wandb; repeatable. Default: the job's report_to")
      .json();
  add("status", commands::status, "Show the daemon, its hosts and its slots", "--json").json();
  add("doctor", commands::doctor,
      "Check this installation, and train a tiny job on each kind of device", "")
      .json();
  add("dashboard", commands::dashboard, "Print the dashboard's link", "");
  add("sweep", commands::sweep, "Train every combination of some settings, and rank them",
      "job.yaml --grid training.muon.lr=0.01,0.02,0.04 --seeds 1,2")
      .job()
      .set()
      .option("--grid", a.grid, "KEY=A,B,C; repeatable")
      .option("--range", a.ranges, "KEY=LOW..HIGH, to draw from evenly; repeatable")
      .option("--log-range", a.log_ranges, "The same on a logarithmic scale, as for a rate")
      .option("--draws", a.draws, "How many points to draw from the ranges")
      .option("--draw-seed", a.draw_seed, "Another one gives other points. Default: 0")
      .option("--request-id", a.request_id, "A repeat with this id gives the same sweep")
      .option("--seeds", a.seeds, "A,B,C: each combination is ranked by its mean over these")
      .flag("--wait", a.wait, "Wait for the runs and rank them, which is the default")
      .flag("--no-wait", a.no_wait, "Only queue the runs, and print their ids")
      .json();
  add("rank", commands::rank, "Rank a sweep's settings as they stand now", "5d41b0c2")
      .option("SWEEP", a.sweep, "The sweep's id")
      .flag("--wait", a.wait, "First wait for its runs")
      .json();
  add("compare", commands::compare, "Show how runs differ, and the step at which they part",
      "3fa9 77c1")
      .flag("--all", a.all, "Also the settings that differ only through defaults")
      .json();
  app.get_subcommand("compare")
      ->add_option("RUN", a.runs, "Two or more runs")
      ->required()
      ->expected(2, 100);
  add("shutdown", commands::shutdown, "Stop the daemon; live runs train on", "");
  add("completion", commands::completion, "Print the script that makes a shell complete muonctl",
      "bash >> ~/.bashrc")
      .option("SHELL", a.shell, "bash, zsh or fish");

  if (argc > 2 && std::string_view(argv[1]) == "__complete") {
    for (const std::string& word : complete(app, {argv + 2, argv + argc}))
      std::cout << word << "\n";
    return 0;
  }

  try {
    if (argc > 1 && std::string_view(argv[1]) == "help") {
      app.parse(std::string(argc > 2 ? argv[2] : "") + " --help");
    }
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp& help) {
    app.exit(help);
    if (app.get_subcommands().empty()) std::cout << "\n" << kFooter << "\n";
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (chosen != nullptr) return chosen(a);
  std::cerr << app.help() << "\n" << kFooter << "\n";
  return 2;
}

}  // namespace
}  // namespace muond

int main(int argc, char** argv) {
  try {
    // gRPC would print its own account of an error beside ours.
    ::setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
    const int status = muond::run(argc, argv);
    if (std::cout.flush()) return status;
    std::cerr << "muonctl: cannot write to standard output\n";
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    const std::size_t end = std::min(message.size(), message.find("\nTraceback ("));
    std::cerr << "muonctl: " << muond::printable(message.substr(0, end)) << "\n"
              << muond::printable_lines(message.substr(std::min(message.size(), end + 1)));
    const auto* known = dynamic_cast<const muond::Error*>(&error);
    if (known != nullptr && known->kind() == muond::ErrorKind::kInvalid) return 2;
  }
  return 1;
}
