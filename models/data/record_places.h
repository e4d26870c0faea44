#pragma once

#include <cstdint>
#include <optional>

#include "core/base/file.h"

namespace muond {

// Where a record of a user's files starts, or a piece of a long text.
// python/muond/_tokenize/token_files.py writes one of these for each to `.places`, beside the
// tokens.
struct RecordPlace {
  // Among all tokens of the source.
  std::int64_t first_token;
  // Among the source's files.
  std::int32_t file;
  // Its lines are the file's, as in a text file. Other records have one line or row.
  std::int32_t has_lines;
  std::int64_t line;
};

// That of the record which has this token. Nothing for tokens of a release that kept no places.
[[nodiscard]] std::optional<RecordPlace> find_record(const fs::path& tokens_folder,
                                                     std::int64_t token);

}  // namespace muond
