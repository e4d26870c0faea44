// What muond/torch/_native.py calls, as torch.ops.muond. It links no Python, and of PyTorch only
// the stable ABI. Settings and routes arrive finished and checked, from muond.optim. That ABI has
// no classes, so Python knows a session by its number.
#include <torch/csrc/stable/library.h>

#include <mutex>

#include "core/base/require.h"
#include "core/kernels/cuda_part.h"
#include "core/optim/record.h"
#include "core/trainer_session.h"
#include "python/native/aten/dispatch.h"
#include "python/native/python_ranks.h"

namespace muond {
namespace {

using Numbers = std::vector<std::int64_t>;
using Tensor = torch::stable::Tensor;
using Tensors = std::vector<std::optional<Tensor>>;

// Python fills in the keys and the parameters, and `start` makes the rest.
struct TorchSession {
  Record keys;
  std::vector<Parameter> parameters;
  std::vector<TrainerLayout> layouts;
  // The names of the kinds of state, in the order in which a step gets them. PyTorch 2.11 leaks
  // each text that it passes, so a step passes none.
  std::vector<std::string> kinds;
  std::unique_ptr<Communicator> shards;
  std::unique_ptr<Communicator> replicas;
  std::unique_ptr<TrainerSession> core;
};

std::mutex sessions_mutex;
std::map<std::int64_t, TorchSession> sessions;

TorchSession& session_of(std::int64_t number) {
  const std::scoped_lock lock(sessions_mutex);
  return sessions.at(number);
}

std::int64_t open() {
  static std::int64_t opened = 0;
  const std::scoped_lock lock(sessions_mutex);
  return sessions.try_emplace(++opened).first->first;
}

void close(std::int64_t number) {
  // Freeing a tensor may need the GIL, so the session ends only once the lock is given back.
  const auto closed = [=] {
    const std::scoped_lock lock(sessions_mutex);
    return sessions.extract(number);
  }();
}

template <typename Value>
void set(std::int64_t number, const std::string& key, const Value& value) {
  session_of(number).keys[key] = value;
}

std::string method(std::int64_t number, at::Device device, std::int64_t rows, std::int64_t cols) {
  const OptimizerSettings settings = optimizer_settings(session_of(number).keys);
  return choose_ns_method(settings, detect_hardware(device), rows, cols).describe();
}

void add_route(std::int64_t number, const std::string& name, const Numbers& shape,
               const std::string& route, std::int64_t rows, std::int64_t cols, const Numbers& axes,
               std::int64_t interleaved_axis, const Numbers& interleaved,
               const Numbers& matrix_rows, std::int64_t neuron_size, std::int64_t neuron_group,
               bool scales_as_transposed) {
  Parameter& parameter = session_of(number).parameters.emplace_back();
  parameter.spec = {name, shape};
  parameter.route = parse_word<Route>(route);
  parameter.rows = rows;
  parameter.cols = cols;
  if (!axes.empty()) parameter.order = {shape, axes, interleaved_axis, interleaved};
  parameter.matrix_rows = matrix_rows;
  parameter.neuron_size = neuron_size;
  parameter.neuron_group = neuron_group;
  parameter.scales_as_transposed = scales_as_transposed;
}

// A box is its offsets and its sizes.
void add_layout(std::int64_t number, at::ScalarType type, const Numbers& shape,
                const std::vector<std::vector<Numbers>>& boxes) {
  TrainerLayout& layout = session_of(number).layouts.emplace_back(type, shape);
  for (const std::vector<Numbers>& box : boxes) layout.boxes.push_back({box.at(0), box.at(1)});
}

// From the number, the rank and the size.
std::unique_ptr<Communicator> ranks_of(const Numbers& ranks) {
  return python_ranks(ranks.at(0), static_cast<int>(ranks.at(1)), static_cast<int>(ranks.at(2)));
}

void start(std::int64_t number, const std::vector<std::string>& kinds, at::Device device,
           const Numbers& shards, const Numbers& replicas, bool mirrors) {
  TorchSession& session = session_of(number);
  session.kinds = kinds;
  session.shards = ranks_of(shards);
  session.replicas = ranks_of(replicas);
  const SessionSettings settings{.optimizer = optimizer_settings(session.keys),
                                 .hardware = detect_hardware(device),
                                 .mirrors_symmetric_results = mirrors,
                                 .trainer_layouts = std::move(session.layouts),
                                 .replicas = session.replicas->world_size()};
  session.core = std::make_unique<TrainerSession>(std::move(session.parameters), settings,
                                                  *session.shards, device);
}

std::vector<at::Tensor> list_of(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }

Tensor begin_step(std::int64_t number, const Tensors& weights, const Tensors& gradients,
                  const Tensors& updates, const std::vector<Tensors>& state) {
  TorchSession& session = session_of(number);
  TrainerTensors tensors{list_of(weights), list_of(gradients), list_of(updates)};
  for (std::size_t place = 0; const std::string& kind : session.kinds)
    tensors.state[kind] = list_of(state.at(place++));
  return session.core->begin_step(std::move(tensors)).stable();
}

// In the order of _HEALTH in _native.py.
std::vector<std::optional<double>> numbers_of(const ParameterHealth& health) {
  std::vector<std::optional<double>> numbers{health.parameter,    health.gradient_rms,
                                             health.update_rms,   health.weight_rms,
                                             health.effective_lr, health.damping};
  if (const auto& range = health.singular_values)
    numbers.insert(numbers.end(), {range->first, range->second});
  return numbers;
}

// `numbers` has the five of a Tuning for each parameter in turn.
std::tuple<double, double, Numbers, Numbers, std::vector<std::vector<std::optional<double>>>>
finish_step(std::int64_t number, const std::vector<double>& numbers, const Tensor& gradient_squares,
            double gradient_divisor, bool measure, bool with_replicas) {
  TorchSession& session = session_of(number);
  std::vector<Tuning> tunings;
  for (std::span left(numbers); left.size() >= 5; left = left.subspan(5))
    tunings.push_back({left[0], left[1], left[2], left[3], left[4]});
  const StepReport report =
      session.core->finish_step(tunings,
                                {.gradient_divisor = gradient_divisor,
                                 .gradient_squares = gradient_squares,
                                 .measure = measure},
                                with_replicas ? session.replicas.get() : nullptr);
  std::vector<std::vector<std::optional<double>>> health(report.health.size());
  std::ranges::transform(report.health, health.begin(), numbers_of);
  return {report.grad_norm,
          report.clip_factor,
          {report.non_finite.begin(), report.non_finite.end()},
          {report.collapsed.begin(), report.collapsed.end()},
          health};
}

void release(std::int64_t number) { session_of(number).core->release(); }

// X X' for a batch, as Newton-Schulz forms it.
Tensor gram_matrices(const Tensor& matrices) {
  const at::Tensor x = matrices;
  const c10::DeviceGuard on_device(x.device());
  const at::Tensor out = x.new_empty({x.size(0), x.size(1), x.size(1)});
  kernels_for(x.device()).multiply({out, x, x.mT(), 1, {}, 0, /*symmetric=*/true});
  return out.stable();
}

std::optional<std::int64_t> cuda_version() {
  return is_built_with_cuda() ? std::optional<std::int64_t>(cuda_major_version()) : std::nullopt;
}

// Only a RuntimeError passes through the dispatcher, so Python is told first what to raise.
template <auto kFunction>
void kernel(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) {
  try {
    TORCH_BOX(kFunction)(stack, arguments, results);
  } catch (const Error& error) {
    dispatch<bool>("muond_python::refuse", "", std::string(error.what()),
                   error.kind() == ErrorKind::kOutOfMemory);
    throw;
  }
}

struct Operator {
  const char* name;
  const char* signature;
  void (*kernel)(StableIValue*, std::uint64_t, std::uint64_t);
};

constexpr std::array kOperators{
    Operator{"open", "() -> int", kernel<&open>},
    Operator{"close", "(int session) -> ()", kernel<&close>},
    Operator{"set_flag", "(int session, str key, bool value) -> ()", kernel<&set<bool>>},
    Operator{"set_number", "(int session, str key, float value) -> ()", kernel<&set<double>>},
    Operator{"set_word", "(int session, str key, str value) -> ()", kernel<&set<std::string>>},
    Operator{"set_numbers", "(int session, str key, float[] value) -> ()",
             kernel<&set<std::vector<double>>>},
    Operator{"method", "(int session, Device device, int rows, int cols) -> str", kernel<&method>},
    Operator{"add_route",
             "(int session, str name, int[] shape, str to, int rows, int cols, int[] axes, "
             "int interleaved_axis, int[] interleaved, int[] matrix_rows, int neuron_size, "
             "int neuron_group, bool scales_as_transposed) -> ()",
             kernel<&add_route>},
    Operator{"add_layout", "(int session, ScalarType dtype, int[] shape, int[][][] boxes) -> ()",
             kernel<&add_layout>},
    Operator{"start",
             "(int session, str[] kinds, Device device, int[] shards, int[] replicas, "
             "bool mirrors) -> ()",
             kernel<&start>},
    Operator{"begin_step",
             "(int session, Tensor?[] weights, Tensor?[] gradients, Tensor?[] updates, "
             "Tensor?[][] state) -> Tensor",
             kernel<&begin_step>},
    Operator{"finish_step",
             "(int session, float[] tunings, Tensor squares, float divisor, bool measure, "
             "bool with_replicas) -> (float, float, int[], int[], float?[][])",
             kernel<&finish_step>},
    Operator{"release", "(int session) -> ()", kernel<&release>},
    Operator{"gram_matrices", "(Tensor matrices) -> Tensor", kernel<&gram_matrices>},
    Operator{"cuda_version", "() -> int?", kernel<&cuda_version>},
};

}  // namespace

STABLE_TORCH_LIBRARY(muond, library) {
  for (const Operator& one : kOperators) library.def(join_words(one.name, one.signature).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(muond, CompositeExplicitAutograd, library) {
  for (const Operator& one : kOperators) library.impl(one.name, one.kernel);
}

}  // namespace muond
