// muon-worker: everything that needs the model. Only muond and muonctl start it.

#include "worker/commands.h"
#include "worker/train/user_signals.h"

namespace {

// Runs before LibTorch's initializers, which take long enough for a request to save to arrive.
[[gnu::section(".preinit_array"),
  gnu::used]] void (*const survive_early_signals)() = muond::handle_user_signals;

}  // namespace

int main(int argc, char** argv) {
  muond::muond_worker_main(argc - 1, argv + 1, /*is_in_python=*/false);
}
