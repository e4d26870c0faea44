#pragma once

namespace muond {

// Runs one of muon-worker's commands, and ends the process. That program calls it, and for a job
// whose model is Python's, python/muond/_worker does.
extern "C" [[noreturn]] void muond_worker_main(int count, const char* const* words,
                                               bool is_in_python);

}  // namespace muond
