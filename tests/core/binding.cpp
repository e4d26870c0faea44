// The module `muond_core`. The optimizer's settings cross as a job's keys, and other enums as their
// positions; tests/support/core.py has their names.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/comm/worlds.h"
#include "core/kernels/staging.h"
#include "core/optim/newton_schulz.h"
#include "core/optim/record.h"
#include "core/optim/singular_range.h"
#include "core/session.h"
#include "models/decoder/expert_ops.h"
#include "muond/optimizer.h"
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
    } else {
      field = from[key].cast<Field>();
    }
    return *this;
  }
};

std::vector<ParameterSpec> specs_of(const std::vector<py::dict>& parameters) {
  std::vector<ParameterSpec> specs;
  for (const py::dict& from : parameters) {
    ParameterSpec& to = specs.emplace_back();
    Reader{from}("name", to.name)("shape", to.shape)("role", to.role)("aliases", to.aliases)(
        "blocks", to.blocks)("frozen", to.frozen)("stack", to.axes.stack)(
        "outputs", to.axes.outputs)("inputs", to.axes.inputs)("is_interleaved", to.is_interleaved)(
        "has_unclear_axes", to.has_unclear_axes)("is_inferred", to.is_inferred)(
        "is_turned", to.is_turned)("head_size", to.head_size);
  }
  return specs;
}

RoutingSettings routing_of(const Record& record, const std::vector<Record>& rules) {
  RoutingSettings settings = routing_settings(record);
  std::ranges::transform(rules, std::back_inserter(settings.rules), route_rule);
  return settings;
}

std::unique_ptr<Session> make_session(const std::vector<py::dict>& specs,
                                      const OptimizerSettings& optimizer,
                                      const RoutingSettings& routing, Communicator& comm,
                                      const std::vector<at::Tensor>& weights,
                                      const py::dict& sharding) {
  SessionSettings to{optimizer, detect_hardware(weights.front().device())};
  const Reader read{sharding};
  read("layout", to.layout)("fixed_rows", to.fixed_rows);
  read("batch_elements", to.batch_elements)("buffer_elements", to.buffer_elements);
  read("weights", to.memory.weights)("state_on_host", to.memory.state_on_host);
  read("partial_sums", to.memory.partial_sums)("hosts", to.memory.hosts);
  read("lanes", to.lanes)("stages", to.stages);
  if (sharding.contains("reduces_in_bf16")) to.reduce_type = at::kBFloat16;
  return std::make_unique<Session>(route_parameters(specs_of(specs), routing), to, comm, weights);
}

std::vector<at::Tensor> or_undefined(const std::vector<std::optional<at::Tensor>>& given) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(given.size());
  for (const auto& tensor : given) tensors.push_back(tensor.value_or(at::Tensor()));
  return tensors;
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
          WithoutGil())
      .def("begin_exchange",
           [=](Communicator& comm, const Transfers& sends, const Transfers& receives) {
             return comm.begin_exchange(convert(sends), convert(receives));
           })
      .def("finish_exchange", &Communicator::finish_exchange, WithoutGil());
  module.def("thread_world", thread_world);
  module.def("take_sent_bytes", take_sent_bytes);
  module.def(
      "nccl_world",
      [](Communicator& host, at::Device device, std::chrono::duration<double> timeout) -> Shared {
        return load_and_join_nccl(host, device, timeout);
      },
      WithoutGil());
  module.def("mpi_world", [](std::chrono::duration<double> timeout) -> Shared {
    return load_and_join_mpi(timeout);
  });
}

void bind_optimizer(py::module_& module) {
  py::class_<OptimizerSettings>(module, "Settings").def(py::init(&optimizer_settings));
  py::class_<Parameter>(module, "Parameter")
      .def_property_readonly("route", [](const Parameter& p) { return word_of(p.route); })
      .def_readonly("reason", &Parameter::reason)
      .def_readonly("cols", &Parameter::cols)
      .def_readonly("matrix_rows", &Parameter::matrix_rows)
      .def_readonly("neuron_size", &Parameter::neuron_size)
      .def_readonly("neuron_group", &Parameter::neuron_group)
      .def_readonly("scales_as_transposed", &Parameter::scales_as_transposed)
      .def_property_readonly("order", [](const Parameter& p) {
        return std::tuple(p.order.axes, p.order.interleaved_axis, p.order.interleaved);
      });
  py::class_<RoutingSettings>(module, "Routing").def(py::init(&routing_of));
  module.def("route", [](const std::vector<py::dict>& specs, const RoutingSettings& routing) {
    return route_parameters(specs_of(specs), routing);
  });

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

  module.def("exact_sum", [](const std::vector<double>& terms) {
    std::array<std::int64_t, exact_sum::kWords> words{};
    for (const double term : terms) exact_sum::add_to(words.data(), term);
    return exact_sum::value(words.data());
  });
  module.def("singular_range", [](const at::Tensor& matrices) {
    const SingularRange range(matrices);
    wait_for(matrices.device());
    return range.values();
  });

  py::class_<StepReport>(module, "StepReport")
      .def_readonly("grad_norm", &StepReport::grad_norm)
      .def_readonly("clip_factor", &StepReport::clip_factor)
      .def_readonly("non_finite", &StepReport::non_finite)
      .def_readonly("collapsed", &StepReport::collapsed);
  py::class_<Session>(module, "Session")
      .def(py::init(&make_session), py::keep_alive<1, 5>())
      .def(
          "start",
          [](Session& session, const std::vector<at::Tensor>& whole) {
            session.start([&](int parameter, std::int64_t first, std::int64_t count) {
              return whole[parameter].reshape(-1).narrow(0, first, count);
            });
          },
          WithoutGil())
      .def(
          "hold_weights",
          [](Session& session, const std::vector<int>& now, const std::vector<int>& next) {
            session.hold_weights(now, next);
          },
          WithoutGil())
      .def(
          "add_round",
          [](Session& session, const std::vector<std::optional<at::Tensor>>& given) {
            session.add_round(or_undefined(given));
          },
          WithoutGil())
      .def(
          "give_round",
          [](Session& session, const std::vector<std::optional<at::Tensor>>& given,
             const std::vector<int>& chosen) { session.give_round(or_undefined(given), chosen); },
          WithoutGil())
      .def("own_lanes",
           [](const Session& session, int rank) {
             const LaneSchedule& schedule = session.plan().reduction.schedule;
             std::vector<std::optional<int>> lanes(schedule.rounds());
             for (int round = 0; round < schedule.rounds(); ++round)
               lanes[round] = schedule.lane_of(rank, round);
             return lanes;
           })
      .def("planned_bytes",
           [](const Session& session, int rank) {
             const RankCost cost =
                 session.plan()
                     .costs(at::kFloat, false, Traffic(session.plan().shards.hosts))
                     .at(rank);
             return std::pair(cost.sent_bytes, cost.sent_away_bytes);
           })
      .def(
          "step",
          [](Session& session, double muon, double adam) { return session.step({muon, adam}); },
          WithoutGil())
      .def("shared",
           [](const Session& session) {
             py::list list;
             for (const SavedParameter& own : session.save().parameters)
               list.append(py::make_tuple(own.shared.updates, own.shared.per_matrix));
             return list;
           })
      .def("rows", [](const Session& session) {
        py::list list;
        for (const StateRows& own : session.save().rows)
          list.append(py::make_tuple(own.kind, own.parameter, own.first_row, own.values));
        return list;
      });
}

// The installed interface.
void bind_library(py::module_& module) {
  module.def("preset", [](int dialect) {
    const Preset own = preset(static_cast<Dialect>(dialect));
    return std::tuple(own.settings, own.routing, own.lr_muon, own.lr_adamw);
  });
  module.def("rate_at", [](const py::dict& keys, std::int64_t step) {
    LrSchedule to;
    Reader{keys}("type", to.type)("peak_lr", to.peak_lr)("final_lr", to.final_lr)(
        "total_steps", to.total_steps)("warmup_steps", to.warmup_steps)("decay_steps",
                                                                        to.decay_steps);
    return to.at(step);
  });
  py::class_<Optimizer>(module, "Optimizer")
      .def(py::init([](const std::vector<py::dict>& given, const std::vector<at::Tensor>& weights,
                       const OptimizerSettings& settings, const RoutingSettings& routing,
                       Communicator* comm) {
             const std::vector<ParameterSpec> specs = specs_of(given);
             const py::gil_scoped_release other_ranks_run;
             return Optimizer(specs, weights, settings, routing, comm);
           }),
           py::keep_alive<1, 6>())
      .def(
          "step",
          [](Optimizer& optimizer, const std::vector<std::optional<at::Tensor>>& gradients,
             double muon, double adam) { optimizer.step(or_undefined(gradients), muon, adam); },
          WithoutGil())
      .def("state", &Optimizer::state)
      .def("load", &Optimizer::load, WithoutGil());
}

void bind_operators(py::module_& module) {
  // The sums of a matrix's weights, which the test keeps until it has read them.
  struct Sums {
    std::vector<ops::Weight> weights(const at::Tensor& matrix) {
      std::vector<ops::Weight> all;
      values.resize(rows.size());
      for (const at::Tensor& part : matrix.split_with_sizes(rows))
        all.push_back({part, &values[all.size()], is_plain});
      return all;
    }

    std::vector<std::int64_t> rows;
    bool is_plain;
    std::vector<at::Tensor> values;
  };
  py::class_<Sums>(module, "Sums")
      .def(py::init<std::vector<std::int64_t>, bool>())
      .def_readonly("values", &Sums::values);
  module.def("linear", [](const at::Tensor& x, const at::Tensor& matrix, Sums& sums,
                          const std::optional<at::Tensor>& addend) {
    return ops::linear(x, sums.weights(matrix).front(), addend.value_or(at::Tensor()));
  });
  module.def("linears", [](const at::Tensor& x, const at::Tensor& matrix, Sums& sums) {
    return ops::linears(x, sums.weights(matrix));
  });
  module.def("grouped_linears", [](const at::Tensor& x, const at::Tensor& matrix, Sums& sums,
                                   const at::Tensor& counts) {
    return ops::grouped_linears(x, sums.weights(matrix), ops::Groups(counts));
  });
  module.def("head_loss", [](const at::Tensor& x, const at::Tensor& matrix, Sums& sums,
                             const at::Tensor& targets) {
    return ops::head_loss(x, sums.weights(matrix).front(), targets);
  });
  module.def("largest_logits", [](const at::Tensor& queries, const at::Tensor& keys) {
    at::Tensor largest;
    std::ignore = ops::attend(queries, keys, keys, 0, &largest);
    return largest;
  });
  module.def("rms_norm", ops::rms_norm).def("plain_rms_norm", ops::plain::rms_norm);
  module.def("rotate", ops::rotate).def("plain_rotate", ops::plain::rotate);
  module.def("swiglu", ops::swiglu).def("plain_swiglu", ops::plain::swiglu);
  module.def("attend",
             [](const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                double dropout) { return ops::attend(queries, keys, values, dropout); });
  module.def("attend_within", [](const at::Tensor& queries, const at::Tensor& keys,
                                 const at::Tensor& values, const std::vector<std::int64_t>& parts,
                                 std::int64_t window) {
    at::Tensor largest;
    const at::Tensor mixed = ops::attend(queries, keys, values, 0, &largest,
                                         ops::Reach::in_parts(parts, keys.device()).within(window));
    return std::pair(mixed, largest);
  });
  module.def("plain_attend",
             [](const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                double dropout) { return ops::plain::attend(queries, keys, values, dropout); });
}

}  // namespace
}  // namespace muond

PYBIND11_MODULE(muond_core, module) {
  muond::bind_communicators(module);
  muond::bind_optimizer(module);
  muond::bind_library(module);
  muond::bind_operators(module);
}
