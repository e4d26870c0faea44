// What muond.torch calls, as torch.ops.muond and torch.classes.muond. It links no Python, so one
// build serves every version. Settings and routes arrive finished and checked, from muond.optim.
// Structures arrive as tuples, in the order of their fields, and leave as dictionaries.
#include <ATen/ops/bmm.h>
#include <ATen/ops/linspace.h>
#include <c10/core/DeviceGuard.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "core/base/require.h"
#include "core/kernels/cuda_part.h"
#include "core/optim/record.h"
#include "core/trainer_session.h"
#include "python/native/python_ranks.h"

namespace muond {
namespace {

using c10::IValue;
using Numbers = std::vector<std::int64_t>;
using Tensors = c10::List<std::optional<at::Tensor>>;

// Python sees a refusal as a ValueError.
template <typename Work>
auto refusing(Work work) {
  try {
    return work();
  } catch (const Error& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
}

template <typename Read>
auto each(const IValue& tuple, Read read) {
  std::vector<std::decay_t<decltype(read(tuple))>> all;
  for (const IValue& item : tuple.toTupleRef().elements()) all.push_back(read(item));
  return all;
}

Numbers numbers_of(const IValue& tuple) {
  return each(tuple, [](const IValue& item) { return item.toInt(); });
}

// From (key, value) pairs.
OptimizerSettings settings_of(const IValue& pairs) {
  Record keys;
  for (const IValue& pair : pairs.toTupleRef().elements()) {
    const IValue& value = pair.toTupleRef().elements()[1];
    Setting& setting = keys[pair.toTupleRef().elements()[0].toStringRef()];
    if (value.isBool()) {
      setting = value.toBool();
    } else if (value.isString()) {
      setting = value.toStringRef();
    } else if (value.isTuple()) {
      setting = each(value, [](const IValue& item) { return item.toDouble(); });
    } else {
      setting = value.toDouble();
    }
  }
  return optimizer_settings(keys);
}

// See `_described` in muond/torch/_session.py.
Parameter parameter_of(const IValue& tuple) {
  const IValue* field = tuple.toTupleRef().elements().begin();
  const auto next = [&]() -> const IValue& { return *field++; };
  Parameter parameter;
  parameter.spec = {next().toStringRef(), numbers_of(next())};
  parameter.route = parse_word<Route>(next().toStringRef());
  parameter.rows = next().toInt();
  parameter.cols = next().toInt();
  parameter.order = {parameter.spec.shape, numbers_of(next()), next().toInt(), numbers_of(next())};
  if (!parameter.order.moves_elements()) parameter.order = {};
  parameter.matrix_rows = numbers_of(next());
  parameter.neuron_size = next().toInt();
  parameter.neuron_group = next().toInt();
  parameter.scales_as_transposed = next().toBool();
  return parameter;
}

TrainerLayout layout_of(const IValue& tuple) {
  const auto& fields = tuple.toTupleRef().elements();
  return {fields[0].toScalarType(), numbers_of(fields[1]), each(fields[2], [](const IValue& box) {
            const auto& sides = box.toTupleRef().elements();
            return Box{numbers_of(sides[0]), numbers_of(sides[1])};
          })};
}

IValue record(std::initializer_list<std::pair<const char*, IValue>> fields) {
  c10::impl::GenericDict all(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [name, value] : fields) all.insert(name, value);
  return all;
}

template <typename Items, typename Write>
IValue list_of(const Items& items, Write write) {
  c10::impl::GenericList all(c10::AnyType::get());
  for (const auto& item : items) all.push_back(write(item));
  return all;
}

std::string method(const IValue& settings, at::Device device, std::int64_t rows,
                   std::int64_t cols) {
  return choose_ns_method(settings_of(settings), detect_hardware(device), rows, cols).describe();
}

// A GPU forms a large symmetric matmul from strips of one triangle. This holds that against
// PyTorch's matmul, as a job does before its first step.
bool has_sound_symmetric_matmul(at::Device device) {
  constexpr std::int64_t kSide = 1030;
  const c10::DeviceGuard on_device(device);
  const at::Tensor values = at::linspace(0, 1e4, 2 * kSide * 8, at::device(device)).sin();
  return std::ranges::all_of(std::array{at::kFloat, at::kHalf, at::kBFloat16}, [&](auto type) {
    const at::Tensor x = values.view({2, kSide, 8}).to(type);
    const at::Tensor out = x.new_empty({2, kSide, kSide});
    kernels_for(device).multiply({out, x, x.mT(), 1, {}, 0, /*symmetric=*/true});
    const at::Tensor wide = x.to(at::kDouble);
    return out.to(at::kDouble).allclose(at::bmm(wide, wide.mT()), 0.01, 0.01);
  });
}

IValue health_record(const ParameterHealth& health) {
  const auto& singular = health.singular_values;
  return record({{"parameter", health.parameter},
                 {"gradient_rms", health.gradient_rms},
                 {"update_rms", health.update_rms},
                 {"weight_rms", health.weight_rms},
                 {"effective_lr", health.effective_lr},
                 {"magma_damping", health.damping},
                 {"min_singular_value", singular ? IValue(singular->first) : IValue()},
                 {"max_singular_value", singular ? IValue(singular->second) : IValue()}});
}

std::vector<at::Tensor> tensors_of(const Tensors& given) {
  std::vector<at::Tensor> all;
  all.reserve(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) all.push_back(given.get(i).value_or(at::Tensor()));
  return all;
}

// From the number, the rank and the size.
std::unique_ptr<Communicator> ranks_of(const Numbers& ranks) {
  return python_ranks(ranks.at(0), static_cast<int>(ranks.at(1)), static_cast<int>(ranks.at(2)));
}

// Its calls are the TrainerSession's.
class TorchSession : public torch::CustomClassHolder {
 public:
  TorchSession(const IValue& keys, const IValue& parameters, const IValue& layouts,
               at::Device device, const Numbers& shards, const Numbers& replicas, bool mirrors)
      : shards_(ranks_of(shards)), replicas_(ranks_of(replicas)) {
    refusing([&] {
      const SessionSettings settings{.optimizer = settings_of(keys),
                                     .hardware = detect_hardware(device),
                                     .mirrors_symmetric_results = mirrors,
                                     .trainer_layouts = each(layouts, layout_of),
                                     .replicas = replicas_->world_size()};
      session_ = std::make_unique<TrainerSession>(each(parameters, parameter_of), settings,
                                                  *shards_, device);
    });
  }

  at::Tensor begin_step(const Tensors& weights, const Tensors& gradients, const Tensors& updates,
                        const c10::Dict<std::string, Tensors>& state) {
    TrainerTensors tensors{tensors_of(weights), tensors_of(gradients), tensors_of(updates)};
    for (const auto& kind : state) tensors.state[kind.key()] = tensors_of(kind.value());
    return refusing([&] { return session_->begin_step(std::move(tensors)); });
  }

  // `numbers` has the five of a Tuning for each parameter in turn.
  IValue finish_step(const std::vector<double>& numbers, const at::Tensor& gradient_squares,
                     double gradient_divisor, bool measure, bool with_replicas) {
    std::vector<Tuning> tunings;
    for (std::span left(numbers); left.size() >= 5; left = left.subspan(5))
      tunings.push_back({left[0], left[1], left[2], left[3], left[4]});
    const StepExtras extras{.gradient_divisor = gradient_divisor,
                            .gradient_squares = gradient_squares,
                            .measure = measure};
    // The caller's autocast must not choose the type of a matmul.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const StepReport report = refusing([&] {
      return session_->finish_step(tunings, extras, with_replicas ? replicas_.get() : nullptr);
    });
    const auto number = [](int index) { return IValue(index); };
    return record({{"grad_norm", report.grad_norm},
                   {"clip_factor", report.clip_factor},
                   {"non_finite", list_of(report.non_finite, number)},
                   {"collapsed", list_of(report.collapsed, number)},
                   {"health", list_of(report.health, health_record)}});
  }

  void release() { session_->release(); }

 private:
  std::unique_ptr<Communicator> shards_;
  std::unique_ptr<Communicator> replicas_;
  std::unique_ptr<TrainerSession> session_;
};

}  // namespace

TORCH_LIBRARY(muond, library) {
  library.def("method", method);
  library.def("has_sound_symmetric_matmul", has_sound_symmetric_matmul);
  library.def("has_cuda", is_built_with_cuda);
  library.class_<TorchSession>("Session")
      .def(torch::init<IValue, IValue, IValue, at::Device, Numbers, Numbers, bool>())
      .def("begin_step", &TorchSession::begin_step)
      .def("finish_step", &TorchSession::finish_step)
      .def("release", &TorchSession::release);
}

}  // namespace muond
