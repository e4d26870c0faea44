#pragma once

#include <memory>
#include <tuple>

#include "core/variants/dion2.h"
#include "core/variants/hyperball.h"
#include "core/variants/magma.h"
#include "core/variants/normuon.h"
#include "core/variants/normuon_longer.h"

namespace muond {

using Variants = std::vector<std::shared_ptr<const Variant>>;

template <typename... Listed>
struct VariantList {
  using Ops = decltype(std::tuple_cat(typename Listed::Ops()...));

  // The variants that the settings turn on, in the order in which they work.
  [[nodiscard]] static Variants chosen_by(const MuonSettings& muon) {
    Variants chosen;
    const auto add = [&]<typename Kind>(const std::optional<Kind>& variant) {
      if (variant) chosen.push_back(std::make_shared<Kind>(*variant));
    };
    (add(Listed::from(muon)), ...);
    return chosen;
  }
};

using AllVariants = VariantList<Magma, Dion2, NorMuon, NorMuonLonger, Hyperball>;

// The lines of such a matrix that go to Newton-Schulz, unless all of it does.
[[nodiscard]] inline std::optional<Lines> lines_chosen_by(const Variants& variants,
                                                          std::int64_t rows, std::int64_t cols) {
  for (const auto& variant : variants) {
    if (const std::optional<Lines> lines = variant->chooses(rows, cols)) return lines;
  }
  return std::nullopt;
}

}  // namespace muond
