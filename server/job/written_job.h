#pragma once

#include "muond/v1/coordinator.pb.h"
#include "server/schema/origins.h"

namespace muond {

// A job as its user gave it: paths are absolute, but nothing else is filled in.
struct WrittenJob {
  v1::Job job;
  Origins origins;

  // Throws kInvalid.
  [[nodiscard]] static WrittenJob read(const v1::JobSource& source);
  void apply(const v1::Overrides& overrides);
};

}  // namespace muond
