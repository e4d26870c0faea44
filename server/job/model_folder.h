#pragma once

#include "server/job/written_job.h"

// What the daemon reads of the folder that `model.from` names. Weights are the worker's to read.
namespace muond {

// Fills in the keys that the folder decides and the job leaves unset. Throws kInvalid.
void read_model_folder(WrittenJob& written);

}  // namespace muond
