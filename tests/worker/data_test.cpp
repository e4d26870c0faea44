#include <gmock/gmock.h>

#include <numeric>

#include "models/data/safetensors.h"
#include "models/data/sample_order.h"
#include "models/decoder/random_start.h"
#include "tests/support/temporary_folder.h"

namespace muond {
namespace {

std::vector<std::int64_t> epoch_of(std::int64_t count, std::int64_t epoch, std::uint64_t seed) {
  std::vector<std::int64_t> samples(count);
  for (std::int64_t i = 0; i < count; ++i) samples[i] = sample_at(epoch * count + i, count, seed);
  return samples;
}

TEST(SampleOrder, EachEpochTakesEachSampleOnceInAnOrderOfItsOwn) {
  for (const std::int64_t count : {1, 2, 3, 16, 17, 1000}) {
    std::vector<std::int64_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    for (const std::int64_t epoch : {0, 1, 1000}) {
      EXPECT_TRUE(std::ranges::is_permutation(epoch_of(count, epoch, 7), all)) << count;
    }
  }
  EXPECT_FALSE(std::ranges::is_sorted(epoch_of(100, 0, 7)));
  EXPECT_NE(epoch_of(100, 0, 7), epoch_of(100, 1, 7));
  EXPECT_NE(epoch_of(100, 0, 7), epoch_of(100, 0, 8));
}

TEST(RandomStart, TwoBlocksWhoseHashesShareTheirLow32BitsStillDiffer) {
  constexpr std::int64_t kBlock = RandomStart::kBlock;
  std::map<std::uint32_t, std::int64_t> seen;
  const auto low_bits = [](std::int64_t block) {
    return static_cast<std::uint32_t>(hash64("w/" + std::to_string(block), 0));
  };
  std::int64_t later = 0;
  while (seen.emplace(low_bits(later), later).second) ++later;
  const RandomStart start(0, {{.name = "w", .shape = {later + 1, kBlock}}});
  const auto values = [&](std::int64_t block) {
    return start.values("w", {DecoderLayout::Start::Kind::kNormal, 1}, block * kBlock, 8);
  };
  EXPECT_FALSE(values(later).equal(values(seen.at(low_bits(later)))));
}

TEST(Safetensors, ABadFileIsRefusedByName) {
  const TemporaryFolder folder;
  const auto with_header = [](const std::string& json) {
    const std::uint64_t size = json.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof size) + json + "12345678";
  };
  const auto open = [&](const std::string& bytes) {
    replace_file(folder / "file", bytes);
    return error_of([&] { std::ignore = SafetensorsFile("", folder / "file"); });
  };
  EXPECT_EQ(open(with_header(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})")),
            "(no error)");
  for (const std::string& bytes :
       {std::string(), std::string("short"), std::string(64, '\xFF'), with_header("[]"),
        with_header(R"({"a":{"dtype":"F32","shape":[4],"data_offsets":[0,16]}})"),
        with_header(R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})"),
        with_header(R"({"a":{"dtype":"F32","shape":[-1,-2],"data_offsets":[0,8]}})"),
        with_header(R"({"a":{"dtype":"F32","shape":[4611686018427387906],"data_offsets":[0,8]}})"),
        with_header(R"({"a":{"dtype":"X","shape":[2],"data_offsets":[0,8]}})")}) {
    EXPECT_THAT(open(bytes), testing::HasSubstr((folder / "file").string())) << bytes;
  }
}

}  // namespace
}  // namespace muond
