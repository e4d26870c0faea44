#include "python/native/python_ranks.h"

#include "core/comm/single_rank.h"
#include "python/native/aten/dispatch.h"

namespace muond {
namespace {

// Python keeps the exception of a transfer that failed, and raises it once the step has unwound.
template <typename... Arguments>
void call(const char* name, const Arguments&... arguments) {
  if (!dispatch<bool>(name, "", arguments...)) throw std::runtime_error("a transfer failed");
}

template <typename Field>
std::vector<Field> column(std::span<const Transfer> transfers, auto field) {
  std::vector<Field> all;
  all.reserve(transfers.size());
  for (const Transfer& transfer : transfers) all.push_back(transfer.*field);
  return all;
}

class PythonRanks final : public Communicator {
 public:
  PythonRanks(std::int64_t number, int rank, int world_size)
      : number_(number), rank_(rank), world_size_(world_size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int world_size() const override { return world_size_; }

  // The exchange ends here too, since no TrainerSession works beside one.
  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    if (sends.empty() && receives.empty()) return 0;
    call("muond_python::exchange", number_, column<std::int64_t>(sends, &Transfer::peer),
         column<at::Tensor>(sends, &Transfer::data),
         column<std::int64_t>(receives, &Transfer::peer),
         column<at::Tensor>(receives, &Transfer::data));
    return 0;
  }
  void finish_exchange(std::int64_t /*number*/) override {}

  [[nodiscard]] at::Tensor sum(const at::Tensor& values) override {
    const at::Tensor total = values.clone(at::MemoryFormat::Contiguous);
    sum_in_place(total);
    return total.to(at::Device(at::kCPU));
  }
  void sum_in_place(const at::Tensor& values) override {
    call("muond_python::sum", number_, values);
  }

 private:
  std::int64_t number_;
  int rank_;
  int world_size_;
};

}  // namespace

std::unique_ptr<Communicator> python_ranks(std::int64_t number, int rank, int world_size) {
  if (world_size == 1) return std::make_unique<SingleRank>();
  return std::make_unique<PythonRanks>(number, rank, world_size);
}

}  // namespace muond
