#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The optimizer's settings as plain data. Their meanings are those of the job's keys. The values of
// Route are stored in saved states.
namespace muond {

// Whose conventions apply in the details that have no setting of their own.
enum class Dialect : std::uint8_t { kTorch, kDeepmd, kBurn, kDion };

enum class ScaleRule : std::uint8_t { kOriginal, kMatchRmsAdamw, kSpectralUnclamped, kNone };

enum class NsSchedule : std::uint8_t { kJordan, kYou, kPolarExpress, kTwoStage, kCustom };

enum class NsPrecision : std::uint8_t { kAuto, kFp32, kBf16, kFp16, kReference };

enum class NormuonSide : std::uint8_t { kRows, kLonger };

// (a, b, c) of one Newton-Schulz step: each singular value x becomes a x + b x^3 + c x^5.
using NsTriple = std::array<double, 3>;

// A parameter's first update has the momentum `from`, and after `steps` updates the usual one.
struct MomentumWarmup {
  double from = 0.85;
  std::int64_t steps = 300;
};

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
  std::optional<MomentumWarmup> momentum_warmup;
  NormuonSide normuon_side = NormuonSide::kRows;
  // Below 1, `nesterov` must be off.
  double fraction = 1;
  bool hyperball = false;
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

// What a parameter does in its model.
enum class Role : std::uint8_t {
  kUndeclared,
  kHidden,
  kConvolution,
  kEmbedding,
  kHead,
  kNorm,
  kBias,
  kRouter,
  // Learned tokens, positions and the like, which are added or joined to activations.
  kTable,
  // Gains and rates, which act element by element.
  kScale,
};

// How a tensor holds matrices: one for each place along `stack`. Each list is in the order in which
// Muon takes its axes. An empty `inputs` stands for all other axes.
struct Axes {
  std::vector<std::int64_t> stack;
  std::vector<std::int64_t> outputs;
  std::vector<std::int64_t> inputs;
};

// A parameter as its model declares it, before anything is sharded.
struct ParameterSpec {
  std::string name;
  std::vector<std::int64_t> shape;
  Role role = Role::kUndeclared;
  // Other names of the same tensor.
  std::vector<std::string> aliases;
  // For fused matrices, each part's count of outputs. The list repeats until it has covered all.
  std::vector<std::int64_t> blocks;
  // The model does not train it, unless a rule says so.
  bool frozen = false;
  // Without `outputs`, a convolution is [outputs, inputs...], and any other tensor is a stack of
  // [outputs, inputs].
  Axes axes;
  // The repeats of a part within one matrix are one part together, as a query's heads are.
  bool is_interleaved = false;
  // `axes` is only one of several readings, so Muon takes the tensor only if a setting chooses one.
  bool has_unclear_axes = false;
  // The rest was read from layers and names. A preset that routes by name passes over it.
  bool is_inferred = false;
  // `axes.outputs` are in truth the inputs, since only outputs can be cut into parts.
  bool is_turned = false;
  // For attention's queries, keys and values: the outputs of one head.
  std::int64_t head_size = 0;
};

enum class Route : std::uint8_t { kMuon, kAdamw, kAdam, kFrozen };

// How Muon reads a tensor of three or more dimensions.
enum class StackView : std::uint8_t { kSlice, kFlat, kLeaveToAdamw };

struct RouteRule {
  std::string match;  // A glob over whole names.
  // If it is empty, the parameters stay on their default routes.
  std::optional<Route> to = Route::kMuon;
  std::vector<std::int64_t> split;
  std::optional<std::int64_t> heads;
  std::optional<StackView> view;
  std::optional<double> lr_scale;
  std::optional<double> weight_decay;
  Axes axes;
};

struct RoutingSettings {
  bool use_muon = false;
  Dialect dialect = Dialect::kTorch;
  std::optional<StackView> muon_mode;
  std::vector<RouteRule> rules;
  bool per_head = false;
};

}  // namespace muond
