#pragma once

#include <string>

#include "muond/v1/coordinator.pb.h"

// What muonctl prints without `--json`.
namespace muond {

[[nodiscard]] std::string report(const v1::Run& run);
[[nodiscard]] std::string report(const v1::ListRunsResponse& list);
[[nodiscard]] std::string report(const v1::Plan& plan);
[[nodiscard]] std::string report(const v1::DaemonStatus& status);
[[nodiscard]] std::string report(const v1::Checkpoint& checkpoint);
[[nodiscard]] std::string report(const v1::VerifyRunResponse& verified);

[[nodiscard]] std::string metrics_csv_header();
[[nodiscard]] std::string metrics_csv_row(const v1::StepMetrics& row);

}  // namespace muond
