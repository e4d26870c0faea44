#pragma once

#include <c10/macros/Macros.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

// A sum held as a wide fixed-point number. Adding to it rounds nothing, so the result is the same
// in any order, and sums from different ranks or GPU threads combine by integer addition.
//
// It is exact for up to 2^31 terms that are sums of products of two floats.
namespace muond::exact_sum {

inline constexpr int kDigits = 20;
inline constexpr int kDigitBits = 32;
// The smallest product of two floats is 2^-298.
inline constexpr int kLowestBit = -298;
// The word after the digits counts terms that are not finite.
inline constexpr int kWords = kDigits + 1;

// Calls `add_to_word(index, amount)` for the words that `term` changes.
template <typename AddToWord>
C10_HOST_DEVICE void add(double term, AddToWord add_to_word) {
  std::uint64_t bits = 0;
  memcpy(&bits, &term, sizeof bits);
  const int exponent = static_cast<int>(bits >> 52 & 0x7ff);
  std::uint64_t mantissa = (bits & ((std::uint64_t{1} << 52) - 1)) | std::uint64_t{1} << 52;
  int position = exponent - 1075 - kLowestBit;
  if (position <= -53) return;
  if (position < 0) {
    mantissa >>= -position;
    position = 0;
  }
  const int digit = position / kDigitBits;
  if (digit + 2 >= kDigits) {
    add_to_word(kDigits, 1);
    return;
  }
  constexpr std::uint64_t kMask = 0xffffffff;
  const std::int64_t sign = bits >> 63 == 0 ? 1 : -1;
  const std::uint64_t rest = mantissa >> (kDigitBits - position % kDigitBits);
  add_to_word(digit, sign * static_cast<std::int64_t>(mantissa << position % kDigitBits & kMask));
  add_to_word(digit + 1, sign * static_cast<std::int64_t>(rest & kMask));
  add_to_word(digit + 2, sign * static_cast<std::int64_t>(rest >> kDigitBits));
}

inline void add_to(std::int64_t* words, double term) {
  add(term, [words](int word, std::int64_t amount) { words[word] += amount; });
}

// NaN if a term was not finite.
[[nodiscard]] inline double value(const std::int64_t* words) {
  if (words[kDigits] != 0) return std::numeric_limits<double>::quiet_NaN();
  long double total = 0;
  for (int digit = kDigits - 1; digit >= 0; --digit) total = total * 0x1p32L + words[digit];
  return static_cast<double>(std::ldexp(total, kLowestBit));
}

}  // namespace muond::exact_sum
