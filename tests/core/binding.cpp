// The module `muond_core`. Enums cross as their positions; tests/support/core.py has their names.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/comm/mpi_communicator.h"
#include "core/comm/nccl_communicator.h"
#include "core/optim/newton_schulz.h"
#include "core/session.h"
#include "models/decoder/ops.h"
#include "tests/core/thread_communicator.h"

namespace muond {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Sets fields from the keys of a dict.
struct Reader {
  py::dict from;

  template <typename Field>
  const Reader& operator()(const char* key, Field& field) const {
    if (!from.contains(key)) return *this;
    if constexpr (std::is_enum_v<Field>) {
      field = static_cast<Field>(from[key].cast<int>());
    } else if constexpr (std::is_same_v<Field, std::optional<StackView>>) {
      (*this)(key, field.emplace());
    } else {
      field = from[key].cast<Field>();
    }
    return *this;
  }
};

OptimizerSettings settings_of(const py::dict& muon, const py::dict& adamw) {
  OptimizerSettings to;
  MuonSettings& m = to.muon;
  const Reader read{muon};
  read("preset", to.dialect)("cautious_weight_decay", to.cautious_weight_decay);
  read("max_grad_norm", to.max_grad_norm)("weight_decay", m.weight_decay)("momentum", m.momentum);
  read("dampening", m.dampening)("nesterov", m.nesterov)("adjust_lr_fn", m.scale_rule);
  read("lr_adjust_coeff", m.rms_coefficient)("ns_schedule", m.ns_schedule)("ns_steps", m.ns_steps);
  read("ns_triples", m.ns_triples)("ns_precision", m.ns_precision)("eps", m.eps);
  read("enable_gram", m.enable_gram)("magma", m.magma)("normuon_beta2", m.normuon_beta2);
  const Reader read_adam{adamw};
  read_adam("beta1", to.adam.beta1)("beta2", to.adam.beta2)("eps", to.adam.eps);
  read_adam("weight_decay", to.adam.weight_decay);
  return to;
}

std::vector<Parameter> route(const std::vector<py::dict>& parameters, const py::dict& muon,
                             const std::vector<py::dict>& rules) {
  std::vector<ParameterSpec> specs;
  for (const py::dict& from : parameters) {
    ParameterSpec& to = specs.emplace_back();
    Reader{from}("name", to.name)("shape", to.shape)("role", to.role)("aliases", to.aliases);
  }
  RoutingSettings settings;
  Reader{muon}("use_muon", settings.use_muon)("preset", settings.dialect)("muon_mode",
                                                                          settings.muon_mode);
  for (const py::dict& from : rules) {
    RouteRule& to = settings.rules.emplace_back();
    Reader{from}("match", to.match)("to", to.to)("split", to.split)("heads", to.heads)("view",
                                                                                       to.view);
  }
  return route_parameters(specs, settings);
}

std::unique_ptr<ShardedOptimizer> make_optimizer(const OptimizerSettings& settings,
                                                 const std::vector<Parameter>& parameters,
                                                 const std::vector<at::Tensor>& weights,
                                                 Communicator& comm, const py::dict& sharding) {
  const NsHardware hardware = detect_hardware(weights.front().device());
  PlanOptions options = plan_options(settings, hardware, comm.world_size(), Layout::kOwner);
  const Reader read{sharding};
  read("layout", options.layout)("fixed_rows", options.fixed_rows);
  read("batch_elements", options.batch_elements)("buffer_elements", options.buffer_elements);
  Residence residence;
  read("sharded_weights", residence.sharded_weights)("state_on_host", residence.state_on_host);
  return std::make_unique<ShardedOptimizer>(settings, hardware, parameters,
                                            plan_optimizer(parameters, options), comm, weights,
                                            residence);
}

void bind_communicators(py::module_& module) {
  using Transfers = std::vector<std::pair<int, at::Tensor>>;
  const auto convert = [](const Transfers& pairs) {
    std::vector<Transfer> transfers;
    for (const auto& [peer, data] : pairs) transfers.push_back({peer, data});
    return transfers;
  };
  using Shared = std::shared_ptr<Communicator>;
  py::class_<Communicator, Shared>(module, "Communicator")
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("world_size", &Communicator::world_size)
      .def("sum", &Communicator::sum, WithoutGil())
      .def(
          "exchange",
          [=](Communicator& comm, const Transfers& sends, const Transfers& receives) {
            comm.exchange(convert(sends), convert(receives));
          },
          WithoutGil());
  module.def("thread_world", thread_world);
  module.def(
      "nccl_world",
      [](Communicator& host, at::Device device, std::chrono::duration<double> timeout) -> Shared {
        return join_nccl_world(host, device, timeout);
      },
      WithoutGil());
#ifdef MUOND_HAVE_MPI
  module.def("mpi_world", [](std::chrono::duration<double> timeout) -> Shared {
    return join_mpi_world(timeout);
  });
#endif
}

void bind_optimizer(py::module_& module) {
  py::class_<OptimizerSettings>(module, "Settings").def(py::init(&settings_of));
  py::class_<Parameter>(module, "Parameter")
      .def_property_readonly("route", [](const Parameter& p) { return route_name(p.route); })
      .def_readonly("reason", &Parameter::reason)
      .def_readonly("cols", &Parameter::cols)
      .def_readonly("matrix_rows", &Parameter::matrix_rows);
  module.def("route", route);

  module.def("orthogonalize",
             [](const OptimizerSettings& settings, int hardware, const at::Tensor& matrix) {
               const NsMethod method = choose_ns_method(settings, static_cast<NsHardware>(hardware),
                                                        matrix.size(0), matrix.size(1));
               const at::Tensor batch =
                   matrix.to(method.input).unsqueeze(0).clone(at::MemoryFormat::Contiguous);
               orthogonalize(method, batch);
               return std::pair(batch.view(method.output()).squeeze(0), method.describe());
             });

  module.def("multiply",
             [](const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, double alpha,
                const std::optional<at::Tensor>& addend, double beta, bool symmetric) {
               kernels_for(out.device())
                   .multiply({out, a, b, alpha, addend.value_or(at::Tensor()), beta, symmetric});
             });

  py::class_<StepReport>(module, "StepReport")
      .def_readonly("grad_norm", &StepReport::grad_norm)
      .def_readonly("clip_factor", &StepReport::clip_factor)
      .def_readonly("non_finite", &StepReport::non_finite)
      .def_readonly("collapsed", &StepReport::collapsed);
  py::class_<ShardedOptimizer>(module, "Optimizer")
      .def(py::init(&make_optimizer), py::keep_alive<1, 5>())
      .def(
          "hold_weights",
          [](ShardedOptimizer& optimizer, const std::vector<int>& now,
             const std::vector<int>& next) { optimizer.hold_weights(now, next); },
          WithoutGil())
      .def("publish_masters", &ShardedOptimizer::publish_masters, WithoutGil())
      .def(
          "add_round",
          [](ShardedOptimizer& optimizer, const std::vector<std::optional<at::Tensor>>& given,
             int lanes) {
            std::vector<at::Tensor> gradients;
            gradients.reserve(given.size());
            for (const auto& gradient : given) gradients.push_back(gradient.value_or(at::Tensor()));
            optimizer.add_round(gradients, lanes);
          },
          WithoutGil())
      .def(
          "step",
          [](ShardedOptimizer& optimizer, double muon, double adam) {
            return optimizer.step({muon, adam});
          },
          WithoutGil())
      .def("shared",
           [](const ShardedOptimizer& optimizer) {
             py::list list;
             for (const SharedState& own : optimizer.state().shared) {
               list.append(py::make_tuple(own.updates, own.magma_scores));
             }
             return list;
           })
      .def("rows", [](const ShardedOptimizer& optimizer) {
        py::list list;
        for (const StateRows& own : optimizer.state().rows(optimizer.plan())) {
          list.append(py::make_tuple(own.kind, own.parameter, own.first_row, own.values));
        }
        return list;
      });
}

void bind_operators(py::module_& module) {
  module.def("linear", ops::linear).def("plain_linear", ops::plain::linear);
  module.def("rms_norm", ops::rms_norm).def("plain_rms_norm", ops::plain::rms_norm);
  module.def("rotate", ops::rotate).def("plain_rotate", ops::plain::rotate);
  module.def("swiglu", ops::swiglu).def("plain_swiglu", ops::plain::swiglu);
  module.def("head_loss", ops::head_loss);
}

}  // namespace
}  // namespace muond

PYBIND11_MODULE(muond_core, module) {
  muond::bind_communicators(module);
  muond::bind_optimizer(module);
  muond::bind_operators(module);
}
