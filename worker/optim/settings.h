#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

// The optimizer's settings as plain data. Their meanings and defaults are those of the job's keys.
namespace muond {

// Whose conventions apply where the implementations differ and no key says.
enum class Dialect : std::uint8_t { kTorch, kDeepmd, kBurn, kDion };

enum class ScaleRule : std::uint8_t { kOriginal, kMatchRmsAdamw, kSpectralUnclamped, kNone };

enum class NsSchedule : std::uint8_t { kJordan, kYou, kPolarExpress, kTwoStage, kCustom };

enum class NsPrecision : std::uint8_t { kAuto, kFp32, kBf16, kFp16, kReference };

// (a, b, c) of one Newton-Schulz step: each singular value x becomes a x + b x^3 + c x^5.
using NsTriple = std::array<double, 3>;

struct MuonSettings {
  double weight_decay = 0;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  ScaleRule scale_rule = ScaleRule::kOriginal;
  double rms_coefficient = 0;

  NsSchedule ns_schedule = NsSchedule::kJordan;
  int ns_steps = 0;                  // For kJordan.
  std::vector<NsTriple> ns_triples;  // For kCustom, one per step.
  NsPrecision ns_precision = NsPrecision::kAuto;
  double eps = 0;
  bool enable_gram = false;

  bool magma = false;
  std::optional<double> normuon_beta2;
};

struct AdamSettings {
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
};

struct OptimizerSettings {
  Dialect dialect = Dialect::kTorch;
  MuonSettings muon;
  AdamSettings adam;
  bool cautious_weight_decay = false;
  double max_grad_norm = 0;
};

// The factor on the orthogonalized update of a `rows` x `cols` matrix.
[[nodiscard]] double update_scale(const MuonSettings& muon, std::int64_t rows, std::int64_t cols);

// Whether momentum is an average of gradients, rather than a sum that is 1 / (1 - mu) times larger.
[[nodiscard]] inline bool averages_momentum(Dialect dialect) {
  return dialect == Dialect::kTorch || dialect == Dialect::kDeepmd;
}

}  // namespace muond
