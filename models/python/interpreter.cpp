#include "models/python/interpreter.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "core/base/fail.h"
#include "models/data/sample_order.h"
#include "models/python/task_error.h"

namespace muond {
namespace {

// The call in progress. A rank makes one at a time.
struct Call {
  Pass* pass = nullptr;
  // An error on this side keeps its kind, whatever Python made of it on the way.
  std::exception_ptr error;
};

Call& call() {
  static Call current;
  return current;
}

template <typename Exception>
void fail_call(const Exception& error) {
  if (!call().error) call().error = std::make_exception_ptr(error);
}

template <typename Work>
void on_pass(const Work& work) {
  TORCH_CHECK(call().pass != nullptr, "no pass is running");
  try {
    work(*call().pass);
  } catch (...) {
    call().error = std::current_exception();
    throw;
  }
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization, cert-err58-cpp)
TORCH_LIBRARY(muond_rank, library) {
  // What Python implements. A job is the resolved one, as JSON.
  library.def(
      "build(str job, str? code_copy, bool trains) -> (int parameters, int stages, "
      "str[] buffer_names, Tensor[] buffers, str[] task_names, int[] train_samples, "
      "int[] validation_samples, int validation_batches, str[] code_files, str[] code_places, "
      "str model_config, int vocab_size, str[] warnings, int key_heads, int[] clipped, "
      "Tensor[] heads_by_row, bool has_after_step, bool judges, str streams_digest)");
  library.def("describe_as_in_format_2(str job, str model_config) -> (int parameters)");
  // These tell of the model that one of those two has last described.
  library.def(
      "parameter(int index) -> (str name, int[] shape, str role, str[] aliases, int[] blocks, "
      "bool frozen, int[] stack, int[] outputs, int[] inputs, bool is_interleaved, "
      "bool has_unclear_axes, bool is_inferred, bool is_turned, int head_size)");
  library.def("stage(int index) -> (int[] parameters)");
  library.def("task_data() -> (str[] own, str[] elsewhere)");
  library.def("digest_samples(int most) -> (int count, str digest)");
  library.def("probe_loss() -> (str why_batches_stay_whole)");
  library.def("disturb_outside_state(bool disturbs) -> (str name)");
  library.def("check_packing() -> ()");
  library.def("start_loaders() -> ()");
  library.def("initial_values(int parameter, int first, int count) -> (Tensor values)");
  library.def("drop_initial_values() -> ()");
  library.def("bind(Tensor[] weights, Tensor[] buffers) -> ()");
  library.def(
      "run(int index, int step, float lr_muon, float lr_adamw, bool is_training, bool goes_back, "
      "Tensor[] tokens) -> (Tensor loss, float targets, float data_ms, str[] scalar_names, "
      "float[] scalar_means, float[] scalar_counts, int[] changed_buffers, Tensor[] "
      "buffer_values, Tensor[] largest_logits)");
  library.def("after_step(int step, float lr_muon, float lr_adamw) -> ()");
  // Bytes travel as tensors.
  library.def("save_streams(bool is_first_rank) -> (Tensor saved)");
  library.def("load_streams(Tensor saved, int micro_batch) -> ()");
  library.def("take_collected() -> (Tensor collected)");
  library.def(
      "judge(int step, float lr_muon, float lr_adamw, Tensor[] collected, bool is_of_average) -> "
      "(str[] number_names, float[] numbers, str[] text_names, str[] texts)");
  library.def("next_token(Tensor tokens) -> (int token)");
  // A sample of a data set has the stream -1.
  library.def(
      "list_samples(int index) -> (str[] tasks, int[] streams, int[] indices, str[] texts)");
  library.def(
      "score_sample(int index, int sample, int step, float lr_muon, float lr_adamw, "
      "Tensor[] tokens) -> (Tensor loss, float targets)");
  library.def("save_tokenizer(str folder) -> ()");
  library.def(
      "export(str job, str model_config, str dtype, int max_shard_bytes, bool adapter, "
      "bool reads_base, str folder) -> ()");

  // What Python calls. It gives an exception to one of the first three, and then lets it go on.
  library.def("fail",
              [](const std::string& message, const std::string& key, const std::string& traceback) {
                fail_call(TaskError(message, key, traceback));
              });
  library.def("fail_for_now",
              [](const std::string& message) { fail_call(Error(ErrorKind::kTransient, message)); });
  library.def("fail_for_memory", [](const std::string& message) {
    fail_call(c10::OutOfMemoryError({"fail_for_memory", __FILE__, __LINE__}, message));
  });
  library.def("forward", [](std::int64_t stage) {
    on_pass([&](Pass& pass) { pass.forward(static_cast<int>(stage)); });
  });
  library.def("backward", [](std::int64_t stage) {
    on_pass([&](Pass& pass) { pass.backward(static_cast<int>(stage)); });
  });
  library.def("add_gradient", [](std::int64_t parameter, const at::Tensor& gradient) {
    on_pass([&](Pass& pass) { pass.add_gradient(static_cast<int>(parameter), gradient); });
  });
  library.def("finish_gradient", [](std::int64_t parameter) {
    on_pass([&](Pass& pass) { pass.finish_gradient(static_cast<int>(parameter)); });
  });
  library.def("split", [](std::int64_t place, std::int64_t count, std::int64_t held_out,
                          bool at_end) { return Split{count, held_out, at_end}.sample(place); });
  library.def("samples",
              [](std::int64_t first, std::int64_t count, std::int64_t of, std::int64_t seed) {
                std::vector<std::int64_t> chosen(count);
                for (std::int64_t& sample : chosen) sample = sample_at(first++, of, seed);
                return chosen;
              });
}

}  // namespace

Reply call_python(const std::string& name, std::vector<c10::IValue> arguments, Pass* pass) {
  const c10::OperatorHandle method =
      c10::Dispatcher::singleton().findSchemaOrThrow(("muond_rank::" + name).c_str(), "");
  method.schema().checkAndNormalizeInputs(arguments);
  call() = {pass, nullptr};
  try {
    method.callBoxed(arguments);
  } catch (...) {
    if (!call().error) throw;
  }
  if (const std::exception_ptr error = std::exchange(call(), {}).error)
    std::rethrow_exception(error);
  return {method.schema(), std::move(arguments)};
}

bool is_python_process() {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("muond_rank::build", "")
      .hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

}  // namespace muond
