#pragma once

#include <functional>

#include "models/decoder/kernels/hopper/attention_block.h"

// FlashAttention's arithmetic. Its backward pass sums the queries' gradient over blocks, with
// atomics or with a copy for each block. Here that gradient has a kernel of its own, which forms
// the softmax once more: seven matmuls for five, and nothing to sum between blocks.
namespace muond::cuda::hopper {

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResidentBlocks)
    attention_forward(const __grid_constant__ AttentionLaunch launch) {
  const AttentionOp& op = launch.op;
  const AttentionBlock<S> block(launch, op.heads, /*holds_keys=*/false);
  if (block.top >= block.length) return;
  block.open(launch.queries);

  Sums<S::kWidth> mixed{};
  float largest[2]{-INFINITY, -INFINITY};
  float total[2]{};
  // The first tile has a query's own key, so `largest` is finite from then on.
  stream_keys(
      launch, block, [] {},
      [&](auto meeting, auto keys, auto values) {
        Sums<S::kStreamRows> scores;
        start_product(scores, block.held(0), keys);
        finish(scores);
        if (meeting.is_partial()) {
          scores.each([&](int i, float& x) {
            if (meeting.hides(scores.row(scores.half(i)), scores.col(i))) x = -INFINITY;
          });
        }
        float next[2]{largest[0], largest[1]};
        scores.each([&](int i, float x) { next[scores.half(i)] = fmaxf(next[scores.half(i)], x); });
        float kept[2];
        float shift[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          next[half] = over_quad(next[half], [](float a, float b) { return fmaxf(a, b); });
          kept[half] = fast_exp2((largest[half] - next[half]) * launch.exponent_scale);
          largest[half] = next[half];
          shift[half] = -next[half] * launch.exponent_scale;
          total[half] *= kept[half];
        }
        scores.each([&](int i, float& x) {
          x = fast_exp2(fmaf(x, launch.exponent_scale, shift[scores.half(i)]));
          total[scores.half(i)] += x;
        });
        mixed.each([&](int i, float& x) { x *= kept[mixed.half(i)]; });
        Rounded weights(scores);
        start_adding(mixed, weights, values);
        finish(mixed);
      });
  if (block.own_top >= block.length) return;

  float share[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total[half] = over_quad(total[half], std::plus());
    share[half] = 1 / total[half];
    if (threadIdx.x % 4 != 0) continue;
    // A row past the part's end gets weights of 0 in the backward pass.
    op.notes[std::int64_t{block.head} * op.notes_per_head() + block.first_note +
             block.position(half)] =
        block.position(half) < block.length
            ? AttentionOp::Note{fmaf(largest[half], launch.exponent_scale, log2f(total[half])),
                                largest[half]}
            : AttentionOp::Note{INFINITY, -INFINITY};
  }
  mixed.each([&](int i, float& x) { x *= share[mixed.half(i)]; });
  block.store(op.output, mixed);
}

// The thread's quarter of the dot product of two heads, or 0 if they are null.
template <int kWidth>
__device__ float part_of_dot(const c10::BFloat16* a, const c10::BFloat16* b) {
  float dot = 0;
  if (a == nullptr) return dot;
#pragma unroll
  for (int left = 0; left < kWidth; left += 32) {
    const uint4 x = reinterpret_cast<const uint4*>(a + left)[threadIdx.x % 4];
    const uint4 y = reinterpret_cast<const uint4*>(b + left)[threadIdx.x % 4];
    const auto add = [&](std::uint32_t two, std::uint32_t others) {
      dot = fmaf(__uint_as_float(two << 16), __uint_as_float(others << 16), dot);
      dot = fmaf(__uint_as_float(two & 0xffff0000), __uint_as_float(others & 0xffff0000), dot);
    };
    add(x.x, y.x), add(x.y, y.y), add(x.z, y.z), add(x.w, y.w);
  }
  return dot;
}

// It also leaves each note's `dot` for the keys' kernel.
template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResidentBlocks)
    attention_to_queries(const __grid_constant__ AttentionLaunch launch) {
  const AttentionOp& op = launch.op;
  const AttentionBlock<S> block(launch, op.heads, /*holds_keys=*/false);
  if (block.top >= block.length) return;
  block.open(launch.queries, launch.of_output);

  AttentionOp::Note notes[2]{};
  const auto complete_notes = [&] {
    if (block.own_top >= block.length) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      AttentionOp::Note& note = op.notes[std::int64_t{block.head} * op.notes_per_head() +
                                         block.first_note + block.position(half)];
      notes[half] = {note.log_sum,
                     over_quad(part_of_dot<S::kWidth>(block.row_of(op.output, half),
                                                      block.row_of(op.of_output, half)),
                               std::plus())};
      if (threadIdx.x % 4 == 0) note.dot = notes[half].dot;
    }
  };

  Sums<S::kWidth> gradient{};
  stream_keys(launch, block, complete_notes, [&](auto meeting, auto keys, auto values) {
    Sums<S::kStreamRows> weights;
    Sums<S::kStreamRows> slopes;
    start_product(weights, block.held(0), keys);
    start_product(slopes, block.held(1), values);
    finish<1>(weights);
    weights.each([&](int i, float& x) {
      x = fast_exp2(fmaf(x, launch.exponent_scale, -notes[weights.half(i)].log_sum));
    });
    if (meeting.is_partial()) {
      weights.each([&](int i, float& x) {
        if (meeting.hides(weights.row(weights.half(i)), weights.col(i))) x = 0;
      });
    }
    finish(slopes);
    slopes.each([&](int i, float& x) { x = weights.values[i] * (x - notes[slopes.half(i)].dot); });
    Rounded of_scores(slopes);
    start_adding(gradient, of_scores, keys);
    finish(gradient);
  });
  gradient.each([&](int, float& x) { x *= launch.scale; });
  block.store(op.of_queries, gradient);
}

inline constexpr int kNoteBytes = kBox * sizeof(AttentionOp::Note);

// Its scores are transposed: a row is a key, and a column a query. The queries of all heads that
// share the key head stream past.
template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kResidentBlocks)
    attention_to_keys(const __grid_constant__ AttentionLaunch launch) {
  static_assert(S::kStreamRows == AttentionOp::kNoteRun);
  using Streamed = typename S::Streamed;
  const AttentionOp& op = launch.op;
  const AttentionBlock<S> block(launch, op.key_heads, /*holds_keys=*/true);
  if (block.top >= block.length) return;
  block.open(launch.keys, launch.values);

  const int sharing = op.heads / op.key_heads;
  const int end = min(block.length, block.top + S::kRows - 1 + op.window);
  const unsigned strips = (end - block.top + kBox - 1) / kBox;
  const auto notes_of = [&](unsigned tile) {
    return block.memory + S::kNotesAt + tile % S::kSlots * kNoteBytes;
  };
  const auto fetch = [&](unsigned tile, Address slot, Address barrier) {
    const int head = block.head * sharing + static_cast<int>(tile / strips);
    const int top = block.top + static_cast<int>(tile % strips) * kBox;
    Streamed{slot}.fetch(launch.queries, 0, block.start + top, head * S::kWidth, barrier);
    Streamed{slot + Streamed::kBytes}.fetch(launch.of_output, 0, block.start + top,
                                            head * S::kWidth, barrier);
    copy_bytes(notes_of(tile),
               op.notes + std::int64_t{head} * op.notes_per_head() + block.first_note + top,
               kNoteBytes, barrier);
  };

  Sums<S::kWidth> of_keys{};
  Sums<S::kWidth> of_values{};
  int top = block.top;
  const auto use = [&](unsigned tile, Address slot) {
    const Meeting<kBox, kBox> meeting{top, block.own_top, op.window};
    top = top + kBox < end ? top + kBox : block.top;
    if (meeting.is_empty()) return;
    const Streamed queries{slot};
    const Streamed of_output{slot + Streamed::kBytes};
    Sums<kBox> weights;
    Sums<kBox> slopes;
    start_product(weights, block.held(0), queries);
    start_product(slopes, block.held(1), of_output);
    finish(weights, slopes);
    if (meeting.is_partial()) {
      weights.each([&](int i, float& x) {
        if (meeting.hides(weights.col(i), weights.row(weights.half(i)))) x = -INFINITY;
      });
    }
#pragma unroll
    for (int first = 0; first < weights.kCount; first += 4) {
      const float4 two = load_shared(notes_of(tile) + weights.col(first) * 8);
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        float& weight = weights.values[i];
        weight = fast_exp2(fmaf(weight, launch.exponent_scale, i % 2 == 0 ? -two.x : -two.z));
        slopes.values[i] = weight * (slopes.values[i] - (i % 2 == 0 ? two.y : two.w));
      }
    }
    Rounded rounded_weights(weights);
    Rounded of_scores(slopes);
    start_adding(of_values, rounded_weights, of_output);
    start_adding(of_keys, of_scores, queries);
    finish(of_values, of_keys);
  };
  block.ring().stream(
      sharing * strips, 2 * Streamed::kBytes + kNoteBytes, fetch, [&] { block.wait_for_held(); },
      use);
  of_keys.each([&](int, float& x) { x *= launch.scale; });
  block.store(op.of_keys, of_keys);
  block.store(op.of_values, of_values);
}

}  // namespace muond::cuda::hopper
