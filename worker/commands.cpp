#include "worker/commands.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/daemon_home.h"
#include "common/formats/helper_folder.h"
#include "common/formats/json.h"
#include "common/process/nvidia_driver.h"
#include "core/base/fail.h"
#include "core/kernels/cuda_part.h"
#include "models/decoder/self_check.h"
#include "worker/checkpoint/export.h"
#include "worker/python_process.h"
#include "worker/report/failures.h"
#include "worker/train/build.h"
#include "worker/train/environment.h"
#include "worker/train/evaluation.h"
#include "worker/train/explanation.h"
#include "worker/train/planner.h"
#include "worker/train/training_loop.h"
#include "worker/train/world.h"

namespace muond {
namespace {

constexpr std::string_view kUsage = R"(muon-worker is started by muond; use muonctl to train.
  muon-worker train RUN_FOLDER ATTEMPT            one rank
  muon-worker run FOLDER                          the job in it, on one rank without a daemon
  muon-worker helper FOLDER                       answers the daemon's request in it
)";

constexpr int kExitInvalid = 2;

v1::HostReport probe() {
  v1::HostReport report;
  report.set_has_cuda(is_built_with_cuda());
  report.set_build(describe_build(/*with_cuda=*/false));
  // Without NVIDIA's driver, a build or a PyTorch that lacks CUDA is no problem.
  if (!has_nvidia_driver()) return report;
  try {
    const GpuSurvey found = survey_gpus();
    report.set_build(describe_build(/*with_cuda=*/true));
    report.set_gpu_problem(found.problem);
    for (const auto& [name, bytes] : found.gpus) {
      v1::HostReport::Gpu& gpu = *report.add_gpus();
      gpu.set_name(name);
      gpu.set_memory_bytes(bytes);
    }
  } catch (const Error& error) {
    report.set_gpu_problem(error.what());
  }
  return report;
}

v1::KernelReport check(const std::string& name) {
  const c10::Device device = name == "cuda" ? c10::Device(at::kCUDA, 0) : at::kCPU;
  v1::Job job;
  job.mutable_resources()->set_threads_per_rank(1);
  job.mutable_training()->set_deterministic(true);
  prepare_process(job, device);
  ops::SelfCheck found{device};
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    found.check_decoder(type, {});
    found.check_symmetric_matmul(type);
  }
  if (device.is_cuda()) found.check_symmetric_matmul(at::kHalf);
  v1::KernelReport report;
  report.set_results(found.count);
  report.mutable_failed()->Assign(found.failed.begin(), found.failed.end());
  return report;
}

// Skips LibTorch's static destructors, which take a tenth of a second. All files are synced by now.
[[noreturn]] void leave(int status) {
  remove_openmp_registration();
  std::_Exit(status);
}

int train(const RunFolder& folder, int number, const PythonProcess& python) {
  const std::optional<std::string> rank_under_mpirun = environment_variable("OMPI_COMM_WORLD_RANK");
  // Ranks outside an MPI call would otherwise outlive a killed mpirun. A rank that the daemon
  // started itself must outlive the daemon.
  if (rank_under_mpirun) prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int rank = std::stoi(rank_under_mpirun.value_or("0"));
  if (!fs::exists(folder.attempt())) {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    fail(ErrorKind::kInvalid,
         "rank {} on host {} cannot see {}; every host must share the daemon's state folder", rank,
         host.data(), folder.root().string());
  }
  const auto attempt = read_json_file<v1::Attempt>(folder.attempt());
  if (attempt.number() != number) return EXIT_FAILURE;

  python.enter_for(attempt.job());

  DaemonLink link(folder, attempt, rank);
  // The world outlasts a failure's report: peers fail once it closes, and mpirun ends this rank.
  std::optional<World> world;
  try {
    run_attempt(folder, attempt, link, world.emplace(attempt, rank));
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    v1::Failure failure = describe_exception(error, &attempt.job());
    if (failure.retry() && failure.cause() != v1::Failure::UNREACHABLE) {
      failure.set_message(
          fmt::format("rank {} on {}: {}", rank, attempt.places(rank).host(), failure.message()));
    }
    // The failure is both printed and sent, since the daemon may be down or the disk full.
    print_failure(failure);
    link.update([&](v1::RankReport& report) { *report.mutable_failure() = failure; });
    link.send();
    // An orderly end of the world would wait for the other ranks.
    leave(EXIT_FAILURE);
  }
}

int train_in_foreground(const RunFolder& folder, const PythonProcess& python) {
  const v1::Attempt attempt = attempt_alone(read_json_file<v1::Job>(folder.job()));
  python.enter_for(attempt.job());
  DaemonLink link(folder, attempt, 0);
  World world(attempt, 0);
  run_attempt(folder, attempt, link, world);
  return EXIT_SUCCESS;
}

v1::HelperReply answer(const HelperFolder& folder, const PythonProcess& python) {
  const v1::HelperRequest request = folder.request();
  const auto tell = std::bind_front(&HelperFolder::tell, folder);
  v1::HelperReply reply;
  if (request.has_plan()) {
    python.enter_for(request.plan().job());
    reply = plan_job(request.plan());
  } else if (request.has_plans()) {
    reply = plan_jobs(request.plans(), tell);
  } else if (request.has_export_model()) {
    const v1::HelperRequest::Export& work = request.export_model();
    if (v1::Manifest saved = read_manifest(work.checkpoint());
        saved.job().model().type() == "transformers") {
      saved.mutable_job()->mutable_model()->set_python(work.python());
      python.enter_for(saved.job());
    }
    export_model(work.checkpoint(), work.folder(), work.options(), work.adapter());
  } else if (request.has_evaluate()) {
    python.enter_for(request.evaluate().job());
    *reply.mutable_evaluation() = evaluate_job(request.evaluate(), tell);
  } else if (request.has_explain()) {
    if (needs_model(request.explain())) python.enter_for(request.explain().job());
    *reply.mutable_explanation() = explain_step(request.explain(), tell);
  } else if (request.has_check_kernels()) {
    *reply.mutable_kernels() = check(request.check_kernels());
  } else if (request.has_probe()) {
    *reply.mutable_host() = probe();
  } else {
    fail(ErrorKind::kRefused,
         "this muon-worker does not know the request; is it older than muond?");
  }
  return reply;
}

int run_command(const std::vector<std::string>& words, bool is_in_python) {
  const PythonProcess python(words, is_in_python);
  const auto is = [&](std::string_view command, std::size_t operands) {
    return words.size() == operands + 1 && words.front() == command;
  };
  if (is("train", 2)) return train(RunFolder(words[1]), std::stoi(words[2]), python);
  if (is("run", 1)) return train_in_foreground(RunFolder(words[1]), python);
  if (is("helper", 1)) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const HelperFolder folder(words[1]);
    folder.write(answer(folder, python));
  } else if (is("--version", 0)) {
    std::cout << "muon-worker " MUOND_VERSION "\n" << std::flush;
  } else {
    std::cerr << kUsage;
    return kExitInvalid;
  }
  return EXIT_SUCCESS;
}

}  // namespace

void muond_worker_main(int count, const char* const* words, bool is_in_python) {
  if (is_in_python) PythonProcess::take_over_signals();
  int status = EXIT_FAILURE;
  try {
    status = run_command({words, words + count}, is_in_python);
  } catch (const std::exception& error) {
    const v1::Failure failure = describe_exception(error);
    if (count > 0 && std::string_view(words[0]) == "run") {
      std::cerr << "muonctl: " + failure.message() + "\n";
    } else {
      print_failure(failure);
    }
    if (failure.cause() == v1::Failure::INVALID) status = kExitInvalid;
  }
  leave(status);
}

}  // namespace muond
