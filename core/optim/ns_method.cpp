#include "core/optim/ns_method.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>

#include "core/base/join_words.h"
#include "core/optim/conventions.h"

namespace muond {
namespace {

constexpr NsTriple kJordan{3.4445, -4.7750, 2.0315};

constexpr std::array<NsTriple, 5> kYou{{{4.0848, -6.8946, 2.9270},
                                        {3.9505, -6.3029, 2.6377},
                                        {3.7418, -5.5913, 2.3037},
                                        {2.8769, -3.1427, 1.2046},
                                        {2.8366, -3.0525, 1.2012}}};

// Polar Express before its safety factor.
constexpr std::array<NsTriple, 5> kPolarBase{
    {{8.28721201814563, -23.595886519098837, 17.300387312530933},
     {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
     {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
     {3.3184196573706015, -2.488488024314874, 0.51004894012372},
     {2.300652019954817, -1.6689039845747493, 0.4188073119525673}}};

// Dion's Polar Express, for a safety factor of 1.02. It is no rescaling of the base triples.
constexpr std::array<NsTriple, 5> kPolarDion{
    {{8.156554524902461, -22.48329292557795, 15.878769915207462},
     {4.042929935166739, -2.808917465908714, 0.5000178451051316},
     {3.8916678022926607, -2.772484153217685, 0.5060648178503393},
     {3.285753657755655, -2.3681294933425376, 0.46449024233003106},
     {2.3465413258596377, -1.7097828382687081, 0.42323551169305323}}};

// Below this short side, FP32 matmuls cost a CPU no more than BF16 ones.
constexpr std::int64_t kSmallestForBf16 = 256;
// From this short side on, the Gram iteration in BF16 is as accurate as the standard one.
constexpr std::int64_t kSmallestForBf16Gram = 768;

std::vector<NsTriple> polar_with_safety_1_05() {
  constexpr double kSafety = 1.05;
  std::vector<NsTriple> steps;
  steps.reserve(kPolarBase.size());
  for (const auto& [a, b, c] : kPolarBase) {
    steps.push_back({a / kSafety, b / std::pow(kSafety, 3), c / std::pow(kSafety, 5)});
  }
  return steps;
}

// Whether `enable_gram` replaces this matrix's schedule with upstream's Gram schedule.
bool takes_gram_schedule(const OptimizerSettings& settings, bool square) {
  return settings.muon.enable_gram &&
         (!square || conventions_of(settings.dialect).gram_takes_squares);
}

// The polynomial and the normaliser: what is computed, as opposed to how.
NsMethod choose_function(const OptimizerSettings& settings, bool square) {
  const MuonSettings& muon = settings.muon;
  const Conventions conventions = conventions_of(settings.dialect);
  NsMethod method;
  method.eps = muon.eps;
  method.add_eps = conventions.adds_eps;
  const bool polar = muon.ns_schedule == NsSchedule::kPolarExpress;
  if (takes_gram_schedule(settings, square) ||
      (polar && conventions.polar_express_is_gram_schedule)) {
    method.steps = polar_with_safety_1_05();
    method.add_eps = true;
    return method;
  }
  switch (muon.ns_schedule) {
    case NsSchedule::kJordan:
      method.steps.assign(muon.ns_steps, kJordan);
      break;
    case NsSchedule::kYou:
      method.steps.assign(kYou.begin(), kYou.end());
      break;
    case NsSchedule::kPolarExpress:
      method.steps.assign(kPolarDion.begin(), kPolarDion.end());
      method.add_eps = true;
      method.norm_factor = 1.02;
      break;
    case NsSchedule::kTwoStage:
      method.steps.assign(8, kJordan);
      method.steps.insert(method.steps.end(), 2, {2, -1.5, 0.5});
      break;
    case NsSchedule::kCustom:
      method.steps = muon.ns_triples;
      break;
  }
  return method;
}

// Rounding gives the Gram matrix small negative eigenvalues, which each step amplifies until a
// restart clears them. The first steps amplify most, so the first segment is the shortest.
std::vector<int> segments_for(const NsMethod& method, int first, int later) {
  std::vector<int> segments;
  for (int left = static_cast<int>(method.steps.size()); left > 0; left -= segments.back()) {
    segments.push_back(std::min(left, segments.empty() ? first : later));
  }
  return segments;
}

// The two schedules for which the Gram iteration is known to be stable in 16 bits.
bool is_stable_in_16_bits(const NsMethod& method) {
  return method.steps == std::vector<NsTriple>(5, kJordan) ||
         method.steps == polar_with_safety_1_05();
}

NsMethod gram_if_cheaper(const NsMethod& standard, NsMethod gram, int first, int later,
                         std::int64_t rows, std::int64_t cols) {
  gram.segments = segments_for(gram, first, later);
  return gram.flops(rows, cols) < standard.flops(rows, cols) ? gram : standard;
}

NsMethod with_types(NsMethod method, c10::ScalarType input, c10::ScalarType work) {
  method.input = input;
  method.work = work;
  return method;
}

NsMethod as_upstream(NsMethod method, const OptimizerSettings& settings, bool square) {
  const Conventions conventions = conventions_of(settings.dialect);
  if (takes_gram_schedule(settings, square)) {
    if (!square) method.segments = {2, 3};
    return with_types(
        method, conventions.reference_rounds_gram_input ? c10::kBFloat16 : c10::kFloat, c10::kHalf);
  }
  method.fused = conventions.reference_fuses;
  return conventions.reference_is_fp32 ? method
                                       : with_types(method, c10::kBFloat16, c10::kBFloat16);
}

}  // namespace

double NsMethod::flops(std::int64_t rows, std::int64_t cols) const {
  const auto side = static_cast<double>(std::min(rows, cols));
  const double tall = side * side * static_cast<double>(std::max(rows, cols));
  const double square = side * side * side;
  // A polynomial without its last term needs no square of the Gram matrix.
  double total = -square * static_cast<double>(std::ranges::count_if(
                               steps, [](const NsTriple& step) { return step[2] == 0; }));
  if (segments.empty()) return total + static_cast<double>(steps.size()) * (3 * tall + square);
  for (const int length : segments) total += 3 * tall + (4 * length - 3) * square;
  return total;
}

std::string NsMethod::describe() const {
  const char* half = work == c10::kHalf ? "fp16" : "bf16";
  return join_words(work == c10::kFloat ? "fp32" : half,
                    segments.empty() ? join_words(" standard ", steps.size())
                                     : join_words(" gram ", c10::Join("+", segments)));
}

NsMethod choose_ns_method(const OptimizerSettings& settings, NsHardware hardware, std::int64_t rows,
                          std::int64_t cols) {
  const NsMethod fp32 = choose_function(settings, rows == cols);
  const std::int64_t side = std::min(rows, cols);
  const bool stable = is_stable_in_16_bits(fp32);

  const auto in_fp32 = [&] { return gram_if_cheaper(fp32, fp32, 2, 3, rows, cols); };
  const auto in_bf16 = [&] {
    const NsMethod bf16 = with_types(fp32, c10::kBFloat16, c10::kBFloat16);
    return stable && side >= kSmallestForBf16Gram ? gram_if_cheaper(bf16, bf16, 1, 2, rows, cols)
                                                  : bf16;
  };
  // FP16 has too little range for a direction that is not yet normalised.
  const auto in_fp16 = [&](c10::ScalarType input) {
    const NsMethod fp16 = with_types(fp32, input, c10::kHalf);
    return stable ? gram_if_cheaper(fp16, fp16, 2, 3, rows, cols) : fp16;
  };

  switch (settings.muon.ns_precision) {
    case NsPrecision::kFp32:
      return in_fp32();
    case NsPrecision::kBf16:
      return in_bf16();
    case NsPrecision::kFp16:
      return in_fp16(c10::kFloat);
    case NsPrecision::kReference:
      return as_upstream(fp32, settings, rows == cols);
    case NsPrecision::kAuto:
      break;
  }
  if (hardware == NsHardware::kGpu) return in_fp16(c10::kBFloat16);
  if (side < kSmallestForBf16) return in_fp32();
  if (hardware == NsHardware::kCpuBf16) return in_bf16();
  // FP32 has the bits to do without a restart, and is then still far nearer than any 16-bit form.
  return stable ? gram_if_cheaper(fp32, fp32, 5, 5, rows, cols) : in_fp32();
}

}  // namespace muond
