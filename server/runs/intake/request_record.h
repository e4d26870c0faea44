#pragma once

#include "core/base/fail.h"
#include "core/base/hash.h"
#include "muond/v1/coordinator.pb.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// An empty record, but for what tells a repeat of this request.
template <typename Request>
[[nodiscard]] v1::StoredRun record_of_request(Request request) {
  constexpr std::size_t kLongestRequestId = 200;
  if (request.request_id().size() > kLongestRequestId)
    fail(ErrorKind::kInvalid, "a request id has at most {} bytes", kLongestRequestId);
  // The digest leaves out the paths, which differ when a script is run again from another folder.
  if constexpr (std::is_same_v<Request, v1::ForkRunRequest>) {
    request.mutable_overrides()->clear_directory();
    request.mutable_overrides()->clear_python();
  } else {
    request.mutable_job()->clear_path();
    request.mutable_job()->clear_python();
    request.mutable_job()->mutable_overrides()->clear_directory();
    request.mutable_job()->mutable_overrides()->clear_python();
  }
  v1::StoredRun record;
  record.set_request_id(request.request_id());
  record.set_request_digest(Hasher().add(request.SerializeAsString()).hex());
  return record;
}

}  // namespace muond
