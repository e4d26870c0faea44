// What muond.torch calls, as torch.ops.muond and torch.classes.muond. It links no Python, so one
// build serves every version. Structures arrive as tuples, in the order of their fields, and leave
// as dictionaries.
#include <torch/custom_class.h>
#include <torch/library.h>

#include "core/base/require.h"
#include "core/comm/group_communicator.h"
#include "core/comm/single_rank.h"
#include "core/kernels/cuda_part.h"
#include "core/optim/checks.h"
#include "python/native/keys.h"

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
    C10_THROW_ERROR(ValueError, in_words_of_keys(error.what()));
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

ParameterSpec spec_of(const IValue& tuple) {
  const auto& own = tuple.toTupleRef().elements();
  return {own[0].toStringRef(),
          numbers_of(own[1]),
          parse_word<Role>(own[2].toStringRef()),
          each(own[3], [](const IValue& alias) { return alias.toStringRef(); }),
          numbers_of(own[4]),
          own[5].toBool()};
}

TrainerLayout holding_of(const IValue& tuple) {
  const auto& own = tuple.toTupleRef().elements();
  return {own[0].toScalarType(), numbers_of(own[1]), each(own[2], [](const IValue& box) {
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

IValue describe(const Parameter& p, const OptimizerSettings& settings, NsHardware hardware) {
  const auto matrix = [&](std::int64_t rows) {
    return record({{"rows", rows},
                   {"cols", p.cols},
                   {"scale", update_scale(settings.muon, rows, p.cols)},
                   {"method", choose_ns_method(settings, hardware, rows, p.cols).describe()}});
  };
  const bool has_neurons = p.route == Route::kMuon && settings.muon.normuon_beta2;
  return record({{"to", word_of(p.route)},
                 {"reason", in_words_of_keys(p.reason)},
                 {"cols", p.cols},
                 {"neuron_size", has_neurons ? IValue(neuron_size(p)) : IValue()},
                 {"matrices", list_of(p.matrix_rows, matrix)}});
}

// The groups' first values, each parameter's route, and warnings about the rules.
IValue resolve(const IValue& keys, const IValue& given_specs, at::Device device) {
  return refusing([&] {
    const ResolvedKeys resolved = resolve_keys(keys);
    const OptimizerSettings& settings = resolved.optimizer;
    const std::vector<ParameterSpec> specs = each(given_specs, spec_of);
    check_specs(specs);
    const std::vector<Parameter> parameters = route_parameters(specs, resolved.routing);
    const auto group = [](double lr, double momentum, double weight_decay) {
      return record({{"lr", lr}, {"momentum", momentum}, {"weight_decay", weight_decay}});
    };
    return record({
        {"muon", group(resolved.rates.muon, settings.muon.momentum, settings.muon.weight_decay)},
        {"adamw", group(resolved.rates.adam, settings.adam.beta1, settings.adam.weight_decay)},
        {"adamw_divisor", resolved.adam_divisor},
        {"averages_momentum", averages_momentum(settings.dialect)},
        {"magma", settings.muon.magma},
        {"warnings", list_of(shadowed_rules(parameters, resolved.routing), std::identity())},
        {"routes", list_of(parameters,
                           [&](const Parameter& p) {
                             return describe(p, settings, detect_hardware(device));
                           })},
    });
  });
}

IValue boxes(std::int64_t first, std::int64_t count, const Numbers& shape) {
  return list_of(boxes_of(first, count, shape), [](const Box& box) {
    return record({{"offsets", box.offsets}, {"sizes", box.sizes}});
  });
}

IValue health_record(const ParameterHealth& own) {
  const auto& singular = own.singular_values;
  return record({{"parameter", own.parameter},
                 {"gradient_rms", own.gradient_rms},
                 {"update_rms", own.update_rms},
                 {"weight_rms", own.weight_rms},
                 {"effective_lr", own.effective_lr},
                 {"magma_damping", own.magma_damping},
                 {"min_singular_value", singular ? IValue(singular->first) : IValue()},
                 {"max_singular_value", singular ? IValue(singular->second) : IValue()}});
}

// A Session on the caller's weights. Its calls are collective where the Session's are.
class TorchSession : public torch::CustomClassHolder {
 public:
  // Without a group's name, it is alone.
  TorchSession(const IValue& keys, const IValue& specs, const IValue& holdings, at::Device device,
               const std::optional<std::string>& group) {
    refusing([&] {
      const ResolvedKeys resolved = resolve_keys(keys);
      SessionSettings settings{resolved.optimizer, resolved.routing, detect_hardware(device)};
      settings.holdings = each(holdings, holding_of);
      comm_ = group ? join_process_group(*group, device) : std::make_unique<SingleRank>();
      session_.emplace(each(specs, spec_of), settings, *comm_, device);
    });
  }

  // `muon` and `adamw` are each a rate, a momentum and a weight decay.
  IValue step(const c10::List<std::optional<at::Tensor>>& weights,
              const c10::List<std::optional<at::Tensor>>& gradients,
              const std::vector<double>& muon, const std::vector<double>& adamw,
              double gradient_divisor, bool measure) {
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
      session_->tune({muon.at(1), muon.at(2), adamw.at(1), adamw.at(2)});
      return session_->step_held(plain(weights), plain(gradients), {muon[0], adamw[0]},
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

  std::int64_t state_bytes() { return session_->own_state_bytes(); }

 private:
  [[nodiscard]] Tensors tensors_of(const SavedState& state) const {
    Tensors all;
    const Dialect dialect = session_->plan().settings.optimizer.dialect;
    for (const auto& [key, tensor] : to_tensor_map(state, comm_->rank(), dialect))
      all.insert(key, tensor);
    return all;
  }

  std::unique_ptr<Communicator> comm_;
  std::optional<Session> session_;
};

}  // namespace

TORCH_LIBRARY(muond, library) {
  library.def("resolve", resolve);
  library.def("boxes", boxes);
  library.def("has_cuda", is_built_with_cuda);
  library.class_<TorchSession>("Session")
      .def(torch::init<IValue, IValue, IValue, at::Device, std::optional<std::string>>())
      .def("step", &TorchSession::step)
      .def("save", &TorchSession::save)
      .def("gather", &TorchSession::gather)
      .def("load", &TorchSession::load)
      .def("count", &TorchSession::count)
      .def("state_bytes", &TorchSession::state_bytes);
}

}  // namespace muond
