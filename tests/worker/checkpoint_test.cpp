#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include <atomic>

#include "common/formats/checkpoint_folder.h"
#include "tests/support/temporary_folder.h"
#include "tests/worker/world.h"
#include "worker/checkpoint/checkpoint_writer.h"

namespace muond {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Fails the Nth write, sync or rename. A write before that takes only a part, as a full disk's may.
class FullDisk final : public FileSystem {
 public:
  explicit FullDisk(int calls_before) : calls_left_(calls_before) {}

  [[nodiscard]] bool has_failed() const { return calls_left_ < 0; }

  ssize_t write(int descriptor, std::string_view bytes) override {
    return fails() ? -1 : FileSystem::write(descriptor, bytes.substr(0, 400));
  }
  int sync(int descriptor) override { return fails() ? -1 : FileSystem::sync(descriptor); }
  int rename(const fs::path& from, const fs::path& to) override {
    return fails() ? -1 : FileSystem::rename(from, to);
  }

 private:
  bool fails() {
    errno = ENOSPC;
    return calls_left_-- == 0;
  }

  std::atomic<int> calls_left_;
};

Snapshot snapshot_at(std::int64_t step) {
  v1::Manifest position;
  position.set_step(step);
  return {position,
          {{{{.cols = 200}, "w"}},
           {{kMaster.name, 0, world->rank(), at::full({1, 200}, step, at::kFloat)}}}};
}

void save(const fs::path& folder, std::int64_t step, FileSystem& system = FileSystem::real()) {
  CheckpointWriter writer({.folder = folder, .keep = 1, .system = &system}, *world);
  writer.begin(snapshot_at(step));
  while (!writer.advance(/*wait=*/false)) {
  }
}

bool on_any_rank(bool own) {
  return sum(*world, std::vector<std::int64_t>{own ? 1 : 0}).front() > 0;
}

TEST(CheckpointWriter, AFailureAtAnyCallReachesAllRanksLosesNothingAndCanBeRetried) {
  for (int victim = 0; victim < world->world_size(); ++victim) {
    for (int calls = 0;; ++calls) {
      SCOPED_TRACE(fmt::format("call {} of rank {}", calls, victim));
      const TemporaryFolder own;
      const fs::path folder = all_gather(*world, own / "checkpoints").front();
      save(folder, 10);

      FullDisk disk(world->rank() == victim ? calls : INT_MAX);
      const std::string error = error_of([&] { save(folder, 20, disk); });
      if (!on_any_rank(disk.has_failed())) {
        EXPECT_EQ(error, "(no error)");
        EXPECT_GE(calls, victim == 0 ? 10 : 4);
        break;
      }
      const std::vector<std::int64_t> steps = checkpoint_steps(folder);
      ASSERT_FALSE(steps.empty());
      // A failure to remove an older checkpoint is none of the save's.
      if (error != "(no error)" || steps.front() != 20) {
        EXPECT_THAT(error, AllOf(HasSubstr(folder.string()), HasSubstr("No space left on device")));
      }
      for (const std::int64_t step : steps) {
        EXPECT_EQ(verify_checkpoint(checkpoint_path(folder, step)).step(), step);
      }
      on_any_rank(false);

      save(folder, 20);
      EXPECT_EQ(verify_checkpoint(checkpoint_path(folder, 20)).step(), 20);
      EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
      on_any_rank(false);
    }
  }
}

}  // namespace
}  // namespace muond
