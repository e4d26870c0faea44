// Trains on the ranks that mpirun starts, with the installed core alone, and prints the weights.
//
//   ranks FOLDER FIRST_STEP LAST_STEP
//
// It starts from the shares in FOLDER, whatever rank count saved them, and saves its own there.

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <muond/mpi.h>
#include <muond/optimizer.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

namespace fs = std::filesystem;

void save(const muond::Optimizer::State& share, const fs::path& path) {
  c10::Dict<std::string, at::Tensor> tensors;
  for (const auto& [key, tensor] : share) tensors.insert(key, tensor);
  const std::vector<char> bytes = torch::jit::pickle_save(tensors);
  std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

muond::Optimizer::State read_all(const fs::path& folder) {
  muond::Optimizer::State state;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::ifstream file(entry.path(), std::ios::binary);
    const c10::IValue share = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
    for (const auto& own : share.toGenericDict())
      state[own.key().toStringRef()] = own.value().toTensor();
  }
  return state;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const fs::path folder = argv[1];
  const int first = std::stoi(argv[2]);
  const int last = std::stoi(argv[3]);
  const auto world = muond::join_mpi_world(std::chrono::seconds(60));

  const muond::Preset preset = muond::preset(muond::Dialect::kDeepmd);
  const muond::LrSchedule schedule{
      .type = muond::LrSchedule::Type::kCosine, .peak_lr = 0.02, .total_steps = 10};
  const std::vector<at::Tensor> weights{at::zeros({10, 16}), at::zeros({10})};
  muond::Optimizer optimizer({{"weight", {10, 16}}, {"bias", {10}}}, weights, preset.settings,
                             preset.routing, world.get());
  if (first > 1) optimizer.load(read_all(folder / std::to_string(first - 1)));

  for (int step = first; step <= last; ++step) {
    // The gradients of half the squared distance to a moving target. Each rank has every Nth row's.
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& weight : weights) {
      const at::Tensor target =
          at::arange(weight.numel(), at::kFloat).square().mul(step).sin().view_as(weight);
      const auto own_rows = [&](const at::Tensor& x) {
        return x.slice(0, world->rank(), x.size(0), world->world_size());
      };
      own_rows(gradients.emplace_back(at::zeros(weight.sizes())))
          .copy_(own_rows(weight.sub(target)));
    }
    optimizer.step(gradients, schedule.at(step), schedule.at(step));
  }

  fs::create_directories(folder / std::to_string(last));
  save(optimizer.state(), folder / std::to_string(last) / std::to_string(world->rank()));
  for (const at::Tensor& weight : weights) {
    for (std::int64_t i = 0; world->rank() == 0 && i < weight.numel(); ++i)
      std::cout << std::hexfloat << weight.view(-1)[i].item<float>() << "\n";
  }
}
