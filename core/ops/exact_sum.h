#pragma once

#include <torch/headeronly/macros/Macros.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>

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

C10_HOST_DEVICE inline void add_to(std::int64_t* words, double term) {
  add(term, [words](int word, std::int64_t amount) { words[word] += amount; });
}

// For a word that several threads add to.
C10_HOST_DEVICE inline void add_atomically(std::int64_t* word, std::int64_t amount) {
  if (amount == 0) return;
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);
#else
  std::atomic_ref(*word).fetch_add(amount, std::memory_order_relaxed);
#endif
}

// The nearest double, or NaN if a term was not finite.
[[nodiscard]] C10_HOST_DEVICE inline double value(const std::int64_t* words) {
  if (words[kDigits] != 0) return NAN;
  std::int64_t carry = 0;
  for (int digit = 0; digit < kDigits; ++digit) carry = (words[digit] + carry) >> kDigitBits;
  const std::int64_t sign = carry < 0 ? -1 : 1;

  // The magnitude's digits, above two zeros so that there are always three to round.
  constexpr int kZeros = 2;
  std::uint32_t digits[kZeros + kDigits + 1] = {};
  int top = 0;
  carry = 0;
  for (int digit = 0; digit <= kDigits; ++digit, carry >>= kDigitBits) {
    carry += sign * words[digit];
    digits[kZeros + digit] = static_cast<std::uint32_t>(carry);
    if (digits[kZeros + digit] != 0) top = kZeros + digit;
  }
  if (top == 0) return 0;

  std::uint64_t leading = std::uint64_t{digits[top]} << kDigitBits | digits[top - 1];
  std::uint32_t rest = digits[top - 2];
  int exponent = (top - 1 - kZeros) * kDigitBits + kLowestBit;
  for (; leading >> 63 == 0; rest <<= 1, --exponent) leading = leading << 1 | rest >> 31;
  // Whatever lies below these 64 bits only breaks a tie.
  for (int digit = 0; digit < top - 2; ++digit) rest |= digits[digit];
  return static_cast<double>(sign) * ldexp(static_cast<double>(leading | (rest != 0)), exponent);
}

}  // namespace muond::exact_sum
