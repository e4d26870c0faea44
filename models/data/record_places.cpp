#include "models/data/record_places.h"

#include <fcntl.h>

#include <cstring>

namespace muond {

std::optional<RecordPlace> find_record(const fs::path& tokens_folder, std::int64_t token) {
  constexpr std::int64_t kBytes = sizeof(RecordPlace);
  if (!fs::exists(tokens_folder / ".places")) return std::nullopt;
  const File file(tokens_folder / ".places", O_RDONLY);
  const auto place_at = [&](std::int64_t index) {
    RecordPlace place{};
    const std::string bytes = file.read_at(index * kBytes, kBytes);
    std::memcpy(&place, bytes.data(), bytes.size());
    return place;
  };
  std::int64_t low = 0;
  for (std::int64_t high = file.size() / kBytes; high - low > 1;) {
    const std::int64_t middle = (low + high) / 2;
    (place_at(middle).first_token <= token ? low : high) = middle;
  }
  return place_at(low);
}

}  // namespace muond
