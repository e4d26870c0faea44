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
  static Call own;
  return own;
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
  library.def("answer(str name, str about, Tensor[] tensors) -> (str, Tensor[])");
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
  library.def("samples",
              [](std::int64_t first, std::int64_t count, std::int64_t of, std::int64_t seed) {
                std::vector<std::int64_t> chosen(count);
                for (std::int64_t& sample : chosen) sample = sample_at(first++, of, seed);
                return chosen;
              });
}

}  // namespace

Message ask_python(const std::string& name, const Message& request, Pass* pass) {
  call() = {pass, nullptr};
  torch::jit::Stack stack{name, request.about.dump(), request.tensors};
  c10::Dispatcher::singleton().findSchemaOrThrow("muond_rank::answer", "").callBoxed(stack);
  if (const std::exception_ptr error = std::exchange(call(), {}).error)
    std::rethrow_exception(error);

  Message reply{nlohmann::json::parse(stack.at(0).toStringRef()), stack.at(1).toTensorVector()};
  if (!reply.about.contains("failure")) return reply;
  const nlohmann::json& failure = reply.about["failure"];
  const std::string message = failure.at("message");
  TORCH_CHECK_WITH(OutOfMemoryError, failure.at("kind") != "out_of_memory", message);
  if (failure.at("kind") == "transient") fail(ErrorKind::kTransient, "{}", message);
  throw TaskError(message, failure.at("key"), failure.at("traceback"));
}

}  // namespace muond
