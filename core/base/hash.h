#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

struct XXH3_state_s;

namespace muond {

// XXH3. It detects accidental damage, and is no protection against a forgery.
[[nodiscard]] std::array<std::uint64_t, 2> hash128(std::string_view bytes, std::uint64_t seed);
[[nodiscard]] std::uint64_t hash64(std::string_view bytes, std::uint64_t seed);

// The 128-bit hash of everything added, as 32 hex digits.
class Hasher {
 public:
  Hasher();

  Hasher& add(std::string_view bytes);

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Hasher& add(Number number) {
    return add(std::string_view(reinterpret_cast<const char*>(&number), sizeof number));
  }

  [[nodiscard]] std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace muond
