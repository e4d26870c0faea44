// Runs each of PyTorch's operators on the device, through its CPU kernel or a stand-in.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "tests/simulated_gpu/backend.h"
#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/stand_ins.h"
#include "tests/simulated_gpu/tensors.h"

namespace simulated_gpu {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKeySet kCpuKey(c10::DispatchKey::CPU);

// The CUDA kernels of these have no deterministic form, as `use_deterministic_algorithms` lists.
bool is_nondeterministic(const std::string& name) {
  static const std::set<std::string> names{"_adaptive_avg_pool2d_backward",
                                           "_adaptive_avg_pool3d_backward",
                                           "_ctc_loss_backward",
                                           "adaptive_max_pool2d_backward",
                                           "avg_pool3d_backward",
                                           "grid_sampler_2d_backward",
                                           "grid_sampler_3d_backward",
                                           "nll_loss2d_forward",
                                           "reflection_pad1d_backward"};
  return names.contains(name);
}

// The host needs a value, a shape or a solver's status from the device.
bool always_waits(const c10::OperatorHandle& handle, const std::string& name) {
  const bool is_solver = name.starts_with("_linalg_") || name == "linalg_eig";
  return is_solver || handle.hasTag(at::Tag::data_dependent_output) ||
         (handle.hasTag(at::Tag::dynamic_output_shape) && name != "index");
}

// Replaces the default CPU generator's state by the device's for as long as it lives.
class DeviceRandomness {
 public:
  explicit DeviceRandomness(int device) : device_(generator_of(device)) { swap(); }
  DeviceRandomness(const DeviceRandomness&) = delete;
  DeviceRandomness& operator=(const DeviceRandomness&) = delete;
  ~DeviceRandomness() { swap(); }

 private:
  void swap() {
    const at::Tensor state = host_.get_state();
    host_.set_state(device_.get_state());
    device_.set_state(state);
  }

  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  at::Generator device_;
};

// One call of an operator, from its arguments on the device to its results there.
class Launch {
 public:
  Launch(const c10::FunctionSchema& schema, const std::string& name, Stack given)
      : schema_(schema), name_(name), given_(std::move(given)), stream_(find_stream()) {}

  [[nodiscard]] Stream stream() const { return stream_; }
  // Indexing with a mask, or with indices that are on the host.
  [[nodiscard]] bool waits() const { return waits_; }

  [[nodiscard]] Stack arguments_on_cpu() {
    Stack values = given_;
    for (std::size_t index = 0; c10::IValue& value : values) {
      const c10::Argument& argument = schema_.arguments()[index++];
      const auto on_cpu = [&](const at::Tensor& tensor) { return lower(tensor, argument); };
      if (value.isTensor()) {
        value = on_cpu(value.toTensor());
      } else if (value.isTensorList()) {
        value = c10::fmap(value.toTensorVector(), on_cpu);
      } else if (value.isOptionalTensorList()) {
        value = lower_indices(value.toOptionalTensorVector());
      } else if (value.isDevice()) {
        value = c10::Device(at::kCPU);
      }
    }
    return values;
  }

  void raise_results(Stack& results) {
    for (const auto& [out, values] : outs_to_resize_)
      reach(stream_, out.resize_(values.sizes()), Use::kWrite, name_).copy_(values);
    const auto on_device = [&](const at::Tensor& values) {
      return result_of(stream_, values, name_);
    };
    for (std::size_t index = 0; c10::IValue& result : results) {
      if (const c10::AliasInfo* alias = schema_.returns()[index++].alias_info()) {
        result = argument_with(*alias);
      } else if (result.isTensor()) {
        result = on_device(result.toTensor());
      } else if (result.isTensorList()) {
        result = c10::fmap(result.toTensorVector(), on_device);
      }
    }
  }

 private:
  [[nodiscard]] Stream find_stream() const {
    for (const c10::IValue& value : given_) {
      if (value.isDevice() && value.toDevice().has_index())
        return current_stream(value.toDevice().index());
      std::vector<at::Tensor> tensors;
      if (value.isTensor()) tensors = {value.toTensor()};
      if (value.isTensorList()) tensors = value.toTensorVector();
      for (const at::Tensor& tensor : tensors) {
        if (tensor.defined() && tensor.is_cuda()) return current_stream(tensor.get_device());
      }
    }
    return current_stream(current_device());
  }

  at::Tensor lower(const at::Tensor& tensor, const c10::Argument& argument) {
    const bool writes = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0 && !writes)) return tensor;
    if (tensor.get_device() != stream_.device) {
      fault("Expected all tensors to be on the same device, but ", name_,
            " on cuda:", stream_.device, " got `", argument.name(), "` on ", tensor.device());
    }
    at::Tensor values = reach(stream_, tensor, writes ? Use::kWrite : Use::kRead, name_);
    if (argument.is_out() && tensor.numel() == 0) outs_to_resize_.emplace_back(tensor, values);
    return values;
  }

  c10::List<std::optional<at::Tensor>> lower_indices(
      const std::vector<std::optional<at::Tensor>>& indices) {
    c10::List<std::optional<at::Tensor>> lowered;
    for (std::optional<at::Tensor> index : indices) {
      if (index && index->defined()) {
        waits_ = waits_ || index->is_cpu() || index->scalar_type() == at::kBool;
        if (index->is_cuda()) index = reach(stream_, *index, Use::kRead, name_);
      }
      lowered.push_back(index);
    }
    return lowered;
  }

  [[nodiscard]] c10::IValue argument_with(const c10::AliasInfo& alias) const {
    const auto found = std::ranges::find_if(schema_.arguments(), [&](const c10::Argument& one) {
      return one.alias_info() != nullptr && *one.alias_info() == alias;
    });
    return given_.at(found - schema_.arguments().begin());
  }

  const c10::FunctionSchema& schema_;
  const std::string& name_;
  Stack given_;
  Stream stream_;
  bool waits_ = false;
  std::vector<std::pair<at::Tensor, at::Tensor>> outs_to_resize_;
};

// A `_foreach_` operator is one launch only for dense tensors of one type.
std::int64_t launches_of(const std::string& name, const Stack& arguments) {
  if (name == "_local_scalar_dense") return 0;
  if (!name.starts_with("_foreach_")) return 1;
  const std::vector<at::Tensor> first = arguments.front().toTensorVector();
  const auto is_alike = [&](const at::Tensor& tensor) {
    return tensor.is_contiguous() && tensor.dtype() == first.front().dtype();
  };
  const bool is_fused = std::ranges::all_of(arguments, [&](const c10::IValue& value) {
    return !value.isTensorList() || std::ranges::all_of(value.toTensorVector(), is_alike);
  });
  return is_fused ? 1 : std::ssize(first);
}

class Kernel final : public c10::OperatorKernel {
 public:
  // `stand_in` may be null.
  explicit Kernel(StandIn stand_in) : stand_in_(stand_in) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  Stack* stack) const {
    const c10::FunctionSchema& schema = handle.schema();
    const std::string name = schema.name().substr(std::string_view("aten::").size());
    const c10::AliasInfo* alias =
        schema.returns().empty() ? nullptr : schema.returns().front().alias_info();
    const bool is_view = alias != nullptr && !alias->isWrite();
    if (is_view || name == "set_" || name == "is_set_to")
      return handle.redispatchBoxed(kCpuKey, stack);
    if (is_nondeterministic(name)) at::globalContext().alertNotDeterministic(name);

    const at::AutoDispatchBelowADInplaceOrView plain;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Launch launch(schema, name, torch::jit::pop(*stack, schema.arguments().size()));
    Stack values = launch.arguments_on_cpu();
    count(Counted::kOperators, name, launches_of(name, values));
    {
      std::optional<DeviceRandomness> randomness;
      if (handle.hasTag(at::Tag::nondeterministic_seeded))
        randomness.emplace(launch.stream().device);
      if (stand_in_ != nullptr) {
        values = stand_in_(Call(schema, values, launch.stream()));
      } else {
        handle.redispatchBoxed(kCpuKey, &values);
      }
    }
    launch.raise_results(values);
    std::ranges::move(values, std::back_inserter(*stack));
    if (launch.waits() || always_waits(handle, name))
      host_waits_for(position_of(launch.stream()), name);
  }

 private:
  StandIn stand_in_;
};

// An operator that is left out decomposes, as it does on a GPU. One that only CUDA has, and that
// has no stand-in, fails with the dispatcher's error.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  StandIns all = attention_stand_ins();
  all.merge(matmul_stand_ins());
  all.merge(layer_stand_ins());
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle handle = dispatcher.findOp(name).value();
    const bool has_kernel = handle.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
                            (name.name.starts_with("aten::_foreach_") && handle.hasSchema() &&
                             !name.overload_name.ends_with("out"));
    if (name.name.starts_with("aten::") && has_kernel)
      all.try_emplace(c10::toString(name).substr(std::string_view("aten::").size()), nullptr);
  }
  // tensors.cpp has these.
  for (const char* name : {"empty.memory_format", "empty_strided", "resize_"}) all.erase(name);
  for (const auto& [name, stand_in] : all) {
    library.impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(stand_in)));
  }
}

}  // namespace
}  // namespace simulated_gpu
