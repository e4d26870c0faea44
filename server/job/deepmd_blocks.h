#pragma once

#include "server/job/written_job.h"

namespace muond {

// Rewrites DeePMD-kit's `optimizer` and `learning_rate` blocks as the `training` keys that they
// stand for, and removes them. Throws kInvalid for a setting that is given in both spellings.
void translate_deepmd_blocks(WrittenJob& written);

}  // namespace muond
