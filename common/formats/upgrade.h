#pragma once

#include "muond/v1/checkpoint.pb.h"
#include "muond/v1/stored_run.pb.h"

// Brings what an earlier release stored up to date, as it is loaded. All other code knows only
// today's records. Each leaves an up-to-date record as it is.
namespace muond {

inline constexpr int kRecordFormatVersion = 2;

void upgrade(v1::StoredRun& record);

// It leaves `format_version` as it was stored, since worker/checkpoint/upgrade.h has one more step.
void upgrade(v1::Manifest& manifest);

}  // namespace muond
