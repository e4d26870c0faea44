#pragma once

#include <string>

#include "muond/v1/job.pb.h"

namespace muond {

// The keys that would lower this resolved job's memory on a GPU, as a sentence.
[[nodiscard]] std::string gpu_memory_advice(const v1::Job& job);

}  // namespace muond
