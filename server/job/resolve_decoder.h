#pragma once

#include "muond/v1/job.pb.h"
#include "server/schema/origins.h"

namespace muond {

// Derives and checks the sizes of a built-in model. Throws kInvalid.
void resolve_decoder(v1::Job& job, const Origins& origins);

}  // namespace muond
