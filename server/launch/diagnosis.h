#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "muond/v1/worker_link.pb.h"

namespace muond {

// Why an attempt failed. It is decided by the failures that the ranks typed and by exit statuses.
// What Open MPI prints is only ever quoted.

// The first cause among the failures in `output`, the one that a rank `reported`, and a rank's
// death by `signal`. A failure that no retry can mend comes first, then the signal, and last the
// failures of peers, which may only be its echoes.
[[nodiscard]] std::optional<v1::Failure> diagnose(std::string_view output,
                                                  const std::optional<v1::Failure>& reported = {},
                                                  std::optional<int> signal = {});

// The last message that mpirun printed between two rules of dashes, as one line, or empty.
[[nodiscard]] std::string last_notice(std::string_view output);

// The end of a program's output, as one line.
[[nodiscard]] std::string last_words(std::string_view output);

}  // namespace muond
