#pragma once

#include <cuda.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <type_traits>

// Hopper's own instructions, one function each, for code that is compiled for sm_90a. NVIDIA's PTX
// manual has their rules. The simulator defines the same functions in C++.
namespace muond::cuda::hopper {

// A place in the block's shared memory.
using Address = std::uint32_t;

__device__ inline Address dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<Address>(__cvta_generic_to_shared(memory));
}

__device__ inline float4 load_shared(Address place) {
  float4 x;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "r"(place));
  return x;
}

// An mbarrier takes 8 bytes. A phase ends when `arrivals` threads and all expected bytes have come.
__device__ inline void create_barrier(Address barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void arrive(Address barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void arrive_and_expect(Address barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// A barrier tells only odd phases from even ones, so it may be at most one phase past `phase`.
__device__ inline void wait_for_phase(Address barrier, unsigned phase) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again; }" ::"r"(barrier),
      "r"(phase & 1)
      : "memory");
}

// Starts a TMA copy of the box at these coordinates. What lies outside the tensor reads as zeros.
__device__ inline void copy_box(Address to, const CUtensorMap& map, int col, int row, int matrix,
                                Address barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

// Both places and the size are multiples of 16 bytes.
__device__ inline void copy_bytes(Address to, const void* from, int bytes, Address barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two values rounded to T, the first in the low half.
template <typename T>
__device__ std::uint32_t pack(float first, float second) {
  std::uint32_t both;
  if constexpr (std::is_same_v<T, c10::Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  }
  return both;
}

// Transposes a block of 8 by 8 of which each quad of the warp has a row.
__device__ inline std::uint32_t transpose_block(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warpgroup's matmuls run in the background. A batch of them stands between `begin_matmuls` and
// `commit_matmuls`, and its registers are not touched until `wait_for_matmuls` has seen it end.
__device__ inline void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_matmuls() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kBatchesLeft>
__device__ void wait_for_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

// Keeps the compiler from moving a use of these registers past a neighbouring call of those three.
template <typename Word, int kCount>
__device__ void pin(Word (&registers)[kCount]) {
#pragma unroll
  for (Word& x : registers) {
    if constexpr (std::is_same_v<Word, float>) {
      asm volatile("" : "+f"(x)::"memory");
    } else {
      asm volatile("" : "+r"(x)::"memory");
    }
  }
}

// PTX wants each register of a sum named.
// clang-format off
#define MUOND_NAMES_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define MUOND_NAMES_64 MUOND_NAMES_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define MUOND_NAMES_96 MUOND_NAMES_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define MUOND_SUM_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define MUOND_SUM_16(i) MUOND_SUM_4(i), MUOND_SUM_4(i + 4), MUOND_SUM_4(i + 8), MUOND_SUM_4(i + 12)
#define MUOND_SUM_32 MUOND_SUM_16(0), MUOND_SUM_16(16)
#define MUOND_SUM_64 MUOND_SUM_32, MUOND_SUM_16(32), MUOND_SUM_16(48)
#define MUOND_SUM_96 MUOND_SUM_64, MUOND_SUM_16(64), MUOND_SUM_16(80)
#define MUOND_WGMMA(shape, type, count, operands)                                              \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type                     \
               " {" MUOND_NAMES_##count "}, " operands ";"                                     \
               : MUOND_SUM_##count                                                             \
               : "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kIsADown}), "n"(int{kIsBDown}))
#define MUOND_WGMMA_IF(shape, count, operands)                                                 \
  if constexpr (kCount == count && std::is_same_v<T, c10::Half>)                               \
    MUOND_WGMMA(shape, "f16", count, operands);                                                \
  if constexpr (kCount == count && std::is_same_v<T, c10::BFloat16>)                           \
    MUOND_WGMMA(shape, "bf16", count, operands)
// clang-format on

// Both multiply 64 rows by 16 terms, and `sum` holds a thread's share of the FP32 result. tiles.h
// says how the registers and the descriptors lie.

// sum = a b, or with `kAdds`, sum += a b. In shared memory, a factor's terms run along the rows of
// its tile, or else down the columns.
template <bool kAdds, typename T = c10::BFloat16, bool kIsADown = false, bool kIsBDown = false,
          int kCount>
__device__ void wgmma(float (&sum)[kCount], std::uint64_t a, std::uint64_t b) {
  static_assert(kCount == 32 || kCount == 64 || kCount == 96);
  MUOND_WGMMA_IF("m64n64k16", 32, "%32, %33, %34, 1, 1, %35, %36");
  MUOND_WGMMA_IF("m64n128k16", 64, "%64, %65, %66, 1, 1, %67, %68");
  MUOND_WGMMA_IF("m64n192k16", 96, "%96, %97, %98, 1, 1, %99, %100");
}

// sum += a b in BF16, where `a` is four registers, and the terms of `b` run down its columns.
template <int kCount>
__device__ void wgmma(float (&sum)[kCount], const std::uint32_t* a, std::uint64_t b) {
  if constexpr (kCount == 32) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" MUOND_NAMES_32
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : MUOND_SUM_32
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    static_assert(kCount == 64);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" MUOND_NAMES_64
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : MUOND_SUM_64
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

}  // namespace muond::cuda::hopper
