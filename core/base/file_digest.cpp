#include "core/base/file_digest.h"

#include <algorithm>

#include "core/base/hash.h"

namespace muond {

std::string digest_of_contents(const File& file, std::int64_t size,
                               const std::function<void(std::int64_t)>& before_read) {
  constexpr std::int64_t kBlockBytes = std::int64_t{1} << 20;
  Hasher digest;
  for (std::int64_t offset = 0; offset < size; offset += kBlockBytes) {
    if (before_read) before_read(offset);
    digest.add(file.read_at(offset, std::min(kBlockBytes, size - offset)));
  }
  return digest.add(size).hex();
}

}  // namespace muond
