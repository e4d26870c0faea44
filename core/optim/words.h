#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "core/base/error.h"
#include "muond/schedule.h"
#include "muond/settings.h"

namespace muond {

// The word that a job writes for each value of the settings' enums, in the enum's order.
template <typename Enum>
inline constexpr std::array<std::string_view, 0> kWords{};
template <>
inline constexpr auto kWords<Dialect> =
    std::to_array<std::string_view>({"torch", "deepmd", "burn", "dion"});
template <>
inline constexpr auto kWords<ScaleRule> =
    std::to_array<std::string_view>({"original", "match_rms_adamw", "spectral_unclamped", "none"});
template <>
inline constexpr auto kWords<NsSchedule> =
    std::to_array<std::string_view>({"jordan", "you", "polar_express", "two_stage", "custom"});
template <>
inline constexpr auto kWords<NsPrecision> =
    std::to_array<std::string_view>({"auto", "fp32", "bf16", "fp16", "reference"});
template <>
inline constexpr auto kWords<NormuonSide> = std::to_array<std::string_view>({"rows", "longer"});
template <>
inline constexpr auto kWords<Role> =
    std::to_array<std::string_view>({"undeclared", "hidden", "convolution", "embedding", "head",
                                     "norm", "bias", "router", "table", "scale"});
template <>
inline constexpr auto kWords<Route> =
    std::to_array<std::string_view>({"muon", "adamw", "adam", "frozen"});
template <>
inline constexpr auto kWords<StackView> = std::to_array<std::string_view>({"slice", "flat", "2d"});
template <>
inline constexpr auto kWords<LrSchedule::Type> =
    std::to_array<std::string_view>({"constant", "cosine", "linear", "exp", "wsd"});
template <>
inline constexpr auto kWords<LrSchedule::Decay> =
    std::to_array<std::string_view>({"inverse_linear", "linear", "cosine"});

template <typename Enum>
[[nodiscard]] std::string word_of(Enum value) {
  return std::string(kWords<Enum>.at(static_cast<std::size_t>(value)));
}

// An empty word, which is a key that the job does not use, gives the first value.
template <typename Enum>
[[nodiscard]] Enum parse_word(std::string_view word) {
  const auto* found = word.empty() ? kWords<Enum>.begin() : std::ranges::find(kWords<Enum>, word);
  if (found == kWords<Enum>.end()) {
    throw Error(ErrorKind::kInvalid, "this build does not know \"" + std::string(word) +
                                         "\"; is it older than what wrote it?");
  }
  return static_cast<Enum>(found - kWords<Enum>.begin());
}

}  // namespace muond
