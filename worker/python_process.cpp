#include "worker/python_process.h"

#include <dlfcn.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <csignal>

#include "common/formats/model_kind.h"
#include "common/process/python_command.h"
#include "common/process/spawn.h"
#include "core/base/fail.h"
#include "core/base/file.h"
#include "worker/train/environment.h"
#include "worker/train/user_signals.h"

namespace muond {

void PythonProcess::enter_for(const v1::Job& job) const {
  if (is_this_one_ || !kind_of(job.model()).runs_in_python) return;
  const std::string& python = job.model().python();
  if (::access(python.c_str(), X_OK) != 0 || fs::is_directory(python))
    refuse_key("model.python", "{} is no program on this host; give the interpreter's whole path",
               python);
  Dl_info library{};
  ::dladdr(reinterpret_cast<const void*>(&PythonProcess::take_over_signals), &library);
  Command command{python_command(python, "model.python", "muond._worker")};
  command.arguments.insert(command.arguments.end(),
                           {fs::absolute(library.dli_fname), MUOND_VERSION, TORCH_VERSION});
  command.arguments.insert(command.arguments.end(), command_.begin(), command_.end());
  // The order of a set of strings must be the same on every rank, and after every restart.
  command.environment["PYTHONHASHSEED"] = "0";
  // The wheel's worker has the libraries of the daemon's PyTorch in its path.
  if (const char* given = std::getenv("MUOND_GIVEN_LIBRARY_PATH"))
    command.environment["LD_LIBRARY_PATH"] = given;
  remove_openmp_registration();
  // One that has come already is sent again, to wait for the interpreter.
  hold_back_user_signals(true);
  if (user_signals().save) ::kill(::getpid(), SIGUSR1);
  if (user_signals().requeue) ::kill(::getpid(), SIGUSR2);
  become(command);
}

void PythonProcess::take_over_signals() {
  handle_user_signals();
  hold_back_user_signals(false);
}

}  // namespace muond
