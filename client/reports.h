#pragma once

#include <set>
#include <string>
#include <vector>

#include "muond/v1/coordinator.pb.h"

// What muonctl prints without `--json`.
namespace muond {

[[nodiscard]] std::string report(const v1::Run& run);
// A scalar that it is sorted by gets a column.
[[nodiscard]] std::string report(const v1::ListRunsResponse& list, const std::string& sort = "");
[[nodiscard]] std::string report(const v1::DaemonStatus& status);
[[nodiscard]] std::string report(const v1::Evaluation& found);
[[nodiscard]] std::string report(const v1::TextSamples& row);
[[nodiscard]] std::string report(const v1::Checkpoint& checkpoint);
[[nodiscard]] std::string report(const v1::VerifyRunResponse& verified);

// Text in a cell is quoted, and never starts a spreadsheet's formula.
[[nodiscard]] std::string csv_header(const google::protobuf::Message& row,
                                     const std::set<std::string>& scalars = {});
[[nodiscard]] std::string csv_row(const google::protobuf::Message& row,
                                  const std::set<std::string>& scalars = {});

// Each key of a job as `--set` would name it, with its value.
[[nodiscard]] std::vector<std::vector<std::string>> settings_of(const v1::Job& job);

}  // namespace muond
