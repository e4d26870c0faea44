#pragma once

#include <memory>
#include <tuple>

#include "core/variants/magma.h"
#include "core/variants/normuon.h"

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

using AllVariants = VariantList<Magma, NorMuon>;

}  // namespace muond
