#include "common/process/secrets.h"

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <vector>

#include "core/base/fail.h"

namespace muond {

std::string random_hex(std::size_t bytes) {
  std::vector<unsigned char> random(bytes);
  if (::getentropy(random.data(), bytes) != 0) fail_system("read", "the random generator");
  return fmt::format("{:02x}", fmt::join(random, ""));
}

bool is_same_secret(std::string_view given, std::string_view expected) {
  return !expected.empty() && given.size() == expected.size() &&
         CRYPTO_memcmp(given.data(), expected.data(), given.size()) == 0;
}

}  // namespace muond
