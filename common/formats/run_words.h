#pragma once

#include <array>
#include <string_view>

// Words about runs that the daemon and muonctl must spell alike.
namespace muond {

// What ListRunsRequest.sort takes, beside the name of a `val_` scalar.
inline constexpr std::array kRunOrders{"name",       "id",       "state",        "step",
                                       "loss",       "val_loss", "peak_lr_muon", "peak_lr_adamw",
                                       "created_at", "best"};

// The start of the warning that says how a run has diverged. Run.diverged says whether it has.
inline constexpr std::string_view kDivergedWarning = "diverged: ";

}  // namespace muond
