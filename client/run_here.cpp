#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "client/requests.h"
#include "common/formats/daemon_home.h"
#include "common/formats/json.h"
#include "common/formats/run_folder.h"
#include "common/process/spawn.h"
#include "core/base/fail.h"

namespace muond::commands {
namespace {

// Returns the status as a shell would give it. The child has this terminal, and Ctrl-C is its own.
int run_in_terminal(const Command& command) {
  const pid_t pid = ::fork();
  if (pid < 0) fail_system("start", command.arguments.front());
  if (pid == 0) {
    try {
      become(command);
    } catch (const Error& error) {
      std::cerr << "muonctl: " << error.what() << "\n";
      std::_Exit(EXIT_FAILURE);
    }
  }
  std::ignore = std::signal(SIGINT, SIG_IGN);
  int status = 0;
  while (::waitpid(pid, &status, 0) < 0) {
    if (errno != EINTR) fail_system("wait for", command.arguments.front());
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

int run_here(const Arguments& arguments) {
  v1::JobSource source = job_of(arguments);
  for (const char* alone :
       {"resources.ranks=1", "resources.min_ranks=null", "resources.expert_ranks=null"})
    source.mutable_overrides()->add_set(alone);
  Connection daemon;
  v1::Job job = call_showing_progress(daemon, &Stub::ResolveJob, source);
  // A breakpoint in a dataset needs the terminal too.
  if (job.data().has_workers()) job.mutable_data()->set_workers(0);

  std::string path = fs::temp_directory_path() / "muond-run-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) fail_system("create", path);
  replace_file(RunFolder(path).job(), to_json(job));
  const int status = run_in_terminal({{sibling_program("muon-worker"), "run", path}});
  fs::remove_all(path);
  return status;
}

}  // namespace muond::commands
