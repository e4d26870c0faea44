#include "tests/simulated_gpu/hopper.h"

#include <deque>
#include <map>
#include <numeric>
#include <string_view>
#include <vector>

#include "tests/simulated_gpu/faults.h"

namespace muond::cuda::hopper {
namespace {

using simulated_gpu::fatal_fault;

// The system keeps the first KiB of a block's shared memory.
constexpr Address kStart = 1024;
constexpr int kBox = 64;
constexpr int kTerms = 16;

struct Barrier {
  void change(int arrivals, int bytes) {
    missing_bytes += bytes;
    missing_arrivals -= arrivals;
    if (missing_arrivals < 0) fatal_fault("an mbarrier got more arrivals than it expects");
    if (missing_arrivals > 0 || missing_bytes != 0) return;
    missing_arrivals = all_arrivals;
    ++phase;
  }

  int all_arrivals = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  unsigned phase = 0;
};

using Terms = std::array<float, kTerms>;
using Batch = std::vector<std::function<void()>>;

std::vector<char> memory;
std::map<Address, Barrier> barriers;
// By thread. The last batch is not yet committed.
std::map<unsigned, std::deque<Batch>> matmuls;

char* shared(Address place, std::size_t bytes, std::size_t alignment) {
  if (place < kStart || place - kStart + bytes > memory.size() || place % alignment != 0)
    fatal_fault("a kernel used shared memory that it does not have, or out of alignment");
  return &memory[place - kStart];
}

// The 128-byte swizzle moves each 16 bytes within their row, by that row's number.
Address swizzled(Address place) { return place ^ (place >> 3 & 0x70); }

float to_float(std::uint16_t bits, bool is_half) {
  return is_half ? static_cast<float>(c10::Half(bits, c10::Half::from_bits()))
                 : std::bit_cast<float>(std::uint32_t{bits} << 16);
}

// The terms of a factor's row or column `line`.
Terms terms_of(Described factor, unsigned line, bool is_half) {
  if (factor.descriptor >> 62 != 1) fatal_fault("a descriptor does not have the 128-byte swizzle");
  const auto field = [&](int bit) { return (factor.descriptor >> bit & 0x3fff) * 16; };
  Terms terms{};
  for (unsigned term = 0; term < kTerms; ++term) {
    const std::uint64_t offset =
        factor.is_transposed
            ? line / kBox * field(16) + line % kBox * 2UL + term / 8 * field(32) + term % 8 * 128UL
            : line / 8 * field(32) + line % 8 * 128UL + term * 2UL;
    std::uint16_t bits = 0;
    std::memcpy(&bits, shared(swizzled(field(0) + offset), 2, 2), 2);
    terms[term] = to_float(bits, is_half);
  }
  return terms;
}

// `rows` are the terms of this thread's two rows of the left factor.
void multiply(std::span<float> sum, bool adds, const std::array<Terms, 2>& rows, Described b,
              bool is_half) {
  for (unsigned first = 0; first < sum.size(); first += 4) {
    for (unsigned side = 0; side < 2; ++side) {
      const Terms column = terms_of(b, 2 * first + threadIdx.x % 4 * 2 + side, is_half);
      for (unsigned half = 0; half < 2; ++half) {
        float& total = sum[first + 2 * half + side];
        total =
            std::inner_product(column.begin(), column.end(), rows[half].begin(), adds ? total : 0);
      }
    }
  }
}

std::deque<Batch>& own_batches() {
  std::deque<Batch>& batches = matmuls[threadIdx.x];
  if (batches.empty()) batches.emplace_back();
  return batches;
}

}  // namespace

void reserve_shared_memory(std::size_t bytes) { memory.assign(bytes, -1); }

Address dynamic_shared_memory() { return kStart; }

float4 load_shared(Address place) {
  float4 x{};
  std::memcpy(&x, shared(place, sizeof x, sizeof x), sizeof x);
  return x;
}

void create_barrier(Address barrier, int arrivals) {
  shared(barrier, 8, 8);
  barriers[barrier] = {arrivals, arrivals};
}

void arrive(Address barrier) { barriers.at(barrier).change(1, 0); }

void arrive_and_expect(Address barrier, int bytes) { barriers.at(barrier).change(1, bytes); }

void wait_for_phase(Address barrier, unsigned phase) {
  const Barrier& awaited = barriers.at(barrier);
  simulated_gpu::wait_until([&] { return (awaited.phase - phase) % 2 == 1; });
}

void copy_box(Address to, const CUtensorMap& map, int col, int row, int matrix, Address barrier) {
  constexpr int kBytes = 2 * kBox * kBox;
  shared(to, kBytes, 1024);
  for (int i = 0; i < kBox * kBox; ++i) {
    const std::int64_t y = row + i / kBox;
    const std::int64_t x = col + i % kBox;
    const std::uint16_t bits = matrix < map.matrices && y < map.rows && x < map.cols
                                   ? map.data[matrix * map.matrix_stride + y * map.row_stride + x]
                                   : 0;
    std::memcpy(shared(swizzled(to + 2 * i), 2, 2), &bits, 2);
  }
  barriers.at(barrier).change(0, -kBytes);
}

void copy_bytes(Address to, const void* from, int bytes, Address barrier) {
  if ((reinterpret_cast<std::uintptr_t>(from) | bytes) % 16 != 0)
    fatal_fault("a bulk copy is not aligned to 16 bytes");
  std::memcpy(shared(to, bytes, 16), from, bytes);
  barriers.at(barrier).change(0, -bytes);
}

std::uint32_t transpose_block(std::uint32_t pair) {
  const simulated_gpu::Gift* lanes = simulated_gpu::share_in_warp({pair});
  const unsigned col = threadIdx.x % 32 / 4;
  const auto element = [&](unsigned row) {
    return lanes[4 * row + col / 2][0] >> col % 2 * 16 & 0xffff;
  };
  return element(threadIdx.x % 4 * 2) | element(threadIdx.x % 4 * 2 + 1) << 16;
}

void commit_matmuls() { own_batches().emplace_back(); }

void run_matmuls(std::size_t batches_left) {
  for (std::deque<Batch>& batches = own_batches(); batches.size() > batches_left + 1;
       batches.pop_front()) {
    for (const std::function<void()>& matmul : batches.front()) matmul();
  }
}

void queue_matmul(std::span<float> sum, bool adds, Described a, Described b, bool is_half) {
  const unsigned row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  own_batches().back().emplace_back([=] {
    multiply(sum, adds, {terms_of(a, row, is_half), terms_of(a, row + 8, is_half)}, b, is_half);
  });
}

// A quad's four threads hold the 16 terms of its two rows between them.
void wgmma(std::span<float> sum, const std::uint32_t* a, std::uint64_t b) {
  const simulated_gpu::Gift* quad =
      simulated_gpu::share_in_warp({a[0], a[1], a[2], a[3]}) + (threadIdx.x % 32 & ~3U);
  std::array<Terms, 2> rows{};
  for (unsigned half = 0; half < 2; ++half) {
    for (unsigned term = 0; term < kTerms; ++term)
      rows[half][term] = to_float(quad[term % 8 / 2][term / 8 * 2 + half] >> term % 2 * 16, false);
  }
  own_batches().back().emplace_back([=] { multiply(sum, true, rows, {b, true}, false); });
}

}  // namespace muond::cuda::hopper

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType /*type*/, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle /*swizzle*/,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  if (rank != 3 || box[0] != 64 || box[1] != 64 || sizes[0] * sizes[1] * sizes[2] == 0 ||
      (reinterpret_cast<std::uintptr_t>(data) | strides[0] | strides[1]) % 16 != 0)
    return CUDA_ERROR_INVALID_VALUE;
  const auto number = [](cuuint64_t x) { return static_cast<std::int64_t>(x); };
  *map = {static_cast<const std::uint16_t*>(data),
          number(sizes[0]),
          number(sizes[1]),
          number(sizes[2]),
          number(strides[0] / 2),
          number(strides[1] / 2)};
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned /*flags*/) {
  *function = std::string_view(name) == "cuTensorMapEncodeTiled"
                  ? reinterpret_cast<void*>(&cuTensorMapEncodeTiled)
                  : nullptr;
  return cudaSuccess;
}
