// muon-worker: everything that needs the model. Only muond and muonctl start it.

#include <cstdlib>

#include "common/process/arithmetic_variables.h"
#include "worker/commands.h"
#include "worker/train/user_signals.h"

namespace {

// The libraries' initializers read variables, and take long enough for a request to save to arrive.
// `unsetenv` does not work yet, so this edits the array that will become `environ`.
void before_the_libraries(int /*count*/, char** /*arguments*/, char** environment) {
  muond::handle_user_signals();
  char** end = environment;
  while (*end != nullptr) ++end;
  std::fill(std::remove_if(environment, end, muond::changes_arithmetic), end, nullptr);
}

[[gnu::section(".preinit_array"), gnu::used]] const auto kFirst = &before_the_libraries;

// The libraries read these variables on first use.
void set_arithmetic_variables() {
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 1);
  // LibTorch's variable names the instruction set that a run records, so the others follow it.
  const char* instruction_set = std::getenv("ATEN_CPU_CAPABILITY");
  if (instruction_set == nullptr || std::string_view(instruction_set) != "avx2") return;
  ::setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2", 1);
  ::setenv("ONEDNN_MAX_CPU_ISA", "AVX2", 1);
}

}  // namespace

int main(int argc, char** argv) {
  set_arithmetic_variables();
  muond::muond_worker_main(argc - 1, argv + 1, /*is_in_python=*/false);
}
