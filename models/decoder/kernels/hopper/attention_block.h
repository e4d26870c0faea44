#pragma once

#include "core/kernels/cuda/hopper/tiles.h"
#include "models/decoder/kernels/attention_op.h"

// What attention's three kernels share. In each, a warpgroup holds 64 rows of one head, queries or
// keys, while tiles of the other side stream past all warpgroups of its block.
namespace muond::cuda::hopper {

using ops::AttentionOp;

struct AttentionLaunch {
  CUtensorMap queries;
  CUtensorMap keys;
  CUtensorMap values;
  CUtensorMap of_output;
  AttentionOp op;
  // 1 / sqrt(width), and that times log2(e).
  float scale;
  float exponent_scale;
  // Blocks go through the heads in sections of this many, whose streams fit the L2 cache together.
  int section;
};

// The sizes of one kernel. It holds `kHeld` tiles for each warpgroup, and streams two.
template <int kHeadWidth, int kGroupCount, int kTileRows, int kSlotCount, int kBlocksPerProcessor,
          int kHeld, int kNoteBytesPerSlot = 0>
struct Shape {
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kRows = kGroups * kBox;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kStreamRows = kTileRows;
  static constexpr int kSlots = kSlotCount;
  static constexpr int kResidentBlocks = kBlocksPerProcessor;

  using Held = Tile<kBox, kWidth>;
  using Streamed = Tile<kStreamRows, kWidth>;
  using Stream = Ring<kSlots, 2 * Streamed::kBytes>;

  // The offsets in shared memory.
  static constexpr int kSlotsAt = kHeld * kGroups * Held::kBytes;
  static constexpr int kNotesAt = kSlotsAt + kSlots * 2 * Streamed::kBytes;
  static constexpr int kBarriersAt = kNotesAt + kSlots * kNoteBytesPerSlot;
  static constexpr int kBytes = kBarriersAt + Stream::kBarrierBytes + 8;
};

template <typename S>
class AttentionBlock {
 public:
  // Within a section, the blocks with the most work start first: the last queries or the first
  // keys.
  __device__ AttentionBlock(const AttentionLaunch& launch, int heads, bool holds_keys) {
    const AttentionOp& op = launch.op;
    const unsigned strips = (op.longest + S::kRows - 1) / S::kRows;
    const unsigned first = blockIdx.x / (strips * launch.section) * launch.section;
    const unsigned size = min(launch.section, static_cast<int>(op.parts * heads - first));
    const unsigned within = blockIdx.x - first * strips;
    const int part = static_cast<int>((first + within % size) / heads);
    head = static_cast<int>((first + within % size) % heads);
    start = op.starts != nullptr ? op.starts[part] : part * op.longest;
    length = op.starts != nullptr ? op.starts[part + 1] - start : op.longest;
    first_note = AttentionOp::first_note(start, part);
    top = static_cast<int>(holds_keys ? within / size : strips - 1 - within / size) * S::kRows;
    // A shuffle lets the compiler see that a warp has one value, which keeps it in one register.
    group = __shfl_sync(~0U, static_cast<int>(threadIdx.x / kGroupThreads), 0);
    own_top = top + group * kBox;
  }

  [[nodiscard]] __device__ typename S::Held held(int which) const { return held(which, group); }
  [[nodiscard]] __device__ typename S::Stream ring() const {
    return {memory + S::kSlotsAt, memory + S::kBarriersAt};
  }

  // Starts to fetch the held tiles from these maps.
  template <typename... Maps>
  __device__ void open(const Maps&... maps) const {
    if (threadIdx.x == 0) {
      ring().create(S::kThreads / 32);
      create_barrier(arrival(), 1);
      arrive_and_expect(arrival(), S::kSlotsAt);
      for (int other = 0; other < S::kGroups; ++other) {
        int which = 0;
        (held(which++, other)
             .fetch(maps, 0, start + top + other * kBox, head * S::kWidth, arrival()),
         ...);
      }
    }
    __syncthreads();
  }
  __device__ void wait_for_held() const { wait_for_phase(arrival(), 0); }

  // The thread's row `half` within the part, and its head in `heads`, or null past the part's end.
  [[nodiscard]] __device__ int position(int half) const { return own_top + Sums<kBox>::row(half); }
  [[nodiscard]] __device__ c10::BFloat16* row_of(AttentionOp::Heads heads, int half) const {
    return position(half) < length
               ? heads.data + (start + position(half)) * heads.row_stride + head * S::kWidth
               : nullptr;
  }

  __device__ void store(AttentionOp::Heads heads, const Sums<S::kWidth>& sums) const {
    const Rounded rounded(sums);
    rounded.store(0, row_of(heads, 0));
    rounded.store(1, row_of(heads, 1));
  }

  Address memory = dynamic_shared_memory();
  int head;
  // The part's first token, length and first note.
  int start;
  int length;
  int first_note;
  // The first rows of the block and of this warpgroup, within the part.
  int top;
  int own_top;
  int group;

 private:
  [[nodiscard]] __device__ typename S::Held held(int which, int of_group) const {
    return {memory + (which * S::kGroups + of_group) * S::Held::kBytes};
  }
  [[nodiscard]] __device__ Address arrival() const { return memory + S::kBytes - 8; }
};

// How the queries from `top` on meet the keys from `left` on.
template <int kQueries, int kKeys>
struct Meeting {
  [[nodiscard]] __device__ bool is_empty() const {
    return top + kQueries <= left || top - (left + kKeys - 1) >= window;
  }
  [[nodiscard]] __device__ bool is_partial() const {
    return top < left + kKeys - 1 || top + kQueries - 1 - left >= window;
  }
  [[nodiscard]] __device__ bool hides(int query, int key) const {
    return static_cast<unsigned>(top - left + query - key) >= static_cast<unsigned>(window);
  }

  int top;
  int left;
  int window;
};

// Streams keys and values past a block that holds queries, from the diagonal backwards. It calls
// `use(meeting, keys, values)` for those that this warpgroup attends to.
template <typename S, typename Meanwhile, typename Use>
__device__ void stream_keys(const AttentionLaunch& launch, const AttentionBlock<S>& block,
                            Meanwhile meanwhile, Use use) {
  using Streamed = typename S::Streamed;
  const AttentionOp& op = launch.op;
  const int last = (min(block.top + S::kRows, block.length) - 1) / S::kStreamRows;
  const int first = max(0, block.top - op.window + 1) / S::kStreamRows;
  const int col = block.head / (op.heads / op.key_heads) * S::kWidth;
  block.ring().stream(
      last - first + 1, 2 * Streamed::kBytes,
      [&](int tile, Address slot, Address barrier) {
        const int row = block.start + (last - tile) * S::kStreamRows;
        Streamed{slot}.fetch(launch.keys, 0, row, col, barrier);
        Streamed{slot + Streamed::kBytes}.fetch(launch.values, 0, row, col, barrier);
      },
      [&] { meanwhile(), block.wait_for_held(); },
      [&](int tile, Address slot) {
        const Meeting<kBox, S::kStreamRows> meeting{block.own_top, (last - tile) * S::kStreamRows,
                                                    op.window};
        if (block.own_top < block.length && !meeting.is_empty())
          use(meeting, Streamed{slot}, Streamed{slot + Streamed::kBytes});
      });
}

template <typename Combine>
__device__ float over_quad(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0U, x, 1));
  return combine(x, __shfl_xor_sync(~0U, x, 2));
}

}  // namespace muond::cuda::hopper
