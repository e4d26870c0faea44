// What muond.torch calls, as torch.ops.muond and torch.classes.muond. It links no Python, so one
// build serves every version. Settings and routes arrive finished and checked, from muond.optim.
// Structures arrive as tuples, in the order of their fields, and leave as dictionaries.
#include <ATen/ops/bmm.h>
#include <ATen/ops/linspace.h>
#include <c10/core/DeviceGuard.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "core/base/require.h"
#include "core/comm/group_communicator.h"
#include "core/comm/single_rank.h"
#include "core/kernels/cuda_part.h"
#include "core/optim/record.h"
#include "core/trainer_session.h"

namespace muond {
namespace {

using c10::IValue;
using Numbers = std::vector<std::int64_t>;
using Tensors = c10::Dict<std::string, at::Tensor>;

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

// See `as_tuple` in muond/torch/_routing.py.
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
  parameter.lr_scale = next().toDouble();
  parameter.weight_decay = next().toOptional<double>();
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

IValue boxes(std::int64_t first, std::int64_t count, const Numbers& shape) {
  return list_of(boxes_of(first, count, shape), [](const Box& box) {
    return record({{"offsets", box.offsets}, {"sizes", box.sizes}});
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

// Its calls are collective where the TrainerSession's are.
class TorchSession : public torch::CustomClassHolder {
 public:
  // Without a group's name, it is alone.
  TorchSession(const IValue& keys, const IValue& parameters, const IValue& layouts,
               at::Device device, const std::optional<std::string>& group, bool mirrors) {
    refusing([&] {
      const SessionSettings settings{.optimizer = settings_of(keys),
                                     .hardware = detect_hardware(device),
                                     .mirrors_symmetric_results = mirrors,
                                     .trainer_layouts = each(layouts, layout_of)};
      comm_ = group ? join_process_group(*group, device) : std::make_unique<SingleRank>();
      session_ = std::make_unique<TrainerSession>(each(parameters, parameter_of), settings, *comm_,
                                                  device);
    });
  }

  IValue step(const c10::List<std::optional<at::Tensor>>& weights,
              const c10::List<std::optional<at::Tensor>>& gradients, const IValue& keys,
              double lr_muon, double lr_adamw, double gradient_divisor, bool measure) {
    const auto plain = [](const c10::List<std::optional<at::Tensor>>& given) {
      std::vector<at::Tensor> all;
      all.reserve(given.size());
      for (std::size_t i = 0; i < given.size(); ++i)
        all.push_back(given.get(i).value_or(at::Tensor()));
      return all;
    };
    // The caller's autocast must not choose the type of a matmul.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const StepReport report = refusing([&] {
      return session_->step(plain(weights), plain(gradients), settings_of(keys),
                            {lr_muon, lr_adamw},
                            {.gradient_divisor = gradient_divisor, .measure = measure});
    });
    const auto number = [](int index) { return IValue(index); };
    return record({{"grad_norm", report.grad_norm},
                   {"clip_factor", report.clip_factor},
                   {"non_finite", list_of(report.non_finite, number)},
                   {"collapsed", list_of(report.collapsed, number)},
                   {"health", list_of(report.health, health_record)}});
  }

  Tensors save() { return tensors_of(session_->save()); }

  Tensors gather(std::optional<std::int64_t> to) {
    return refusing([&] { return tensors_of(session_->gather(to)); });
  }

  // `problem` is what this rank has already found wrong with the state, if anything.
  void load(const Tensors& tensors, const std::string& problem) {
    refusing([&] {
      TensorMap state;
      for (const auto& entry : tensors) state[entry.key()] = entry.value();
      session_->load([&]() -> const TensorMap& {
        require(problem.empty(), problem);
        return state;
      });
    });
  }

  // The number of ranks that pass true.
  std::int64_t count(bool flag) { return sum(*comm_, Numbers{flag ? 1 : 0}).front(); }

  std::int64_t state_bytes() { return session_->state_bytes(); }

 private:
  [[nodiscard]] Tensors tensors_of(const SavedState& state) const {
    Tensors all;
    const Dialect dialect = session_->plan().settings.optimizer.dialect;
    for (const auto& [key, tensor] : to_tensor_map(state, comm_->rank(), dialect))
      all.insert(key, tensor);
    return all;
  }

  std::unique_ptr<Communicator> comm_;
  std::unique_ptr<TrainerSession> session_;
};

}  // namespace

TORCH_LIBRARY(muond, library) {
  library.def("method", method);
  library.def("has_sound_symmetric_matmul", has_sound_symmetric_matmul);
  library.def("boxes", boxes);
  library.def("has_cuda", is_built_with_cuda);
  library.class_<TorchSession>("Session")
      .def(torch::init<IValue, IValue, IValue, at::Device, std::optional<std::string>, bool>())
      .def("step", &TorchSession::step)
      .def("save", &TorchSession::save)
      .def("gather", &TorchSession::gather)
      .def("load", &TorchSession::load)
      .def("count", &TorchSession::count)
      .def("state_bytes", &TorchSession::state_bytes);
}

}  // namespace muond
