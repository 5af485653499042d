// The tiled F16 matmul that the vision tower and 16-bit language models share.
//
// `narrowed` is x as F16 [rows, inputs], each row to be multiplied by its entry of `factors`. A stage of
// shared memory is LINEAR_TILE rows of x and as many of W, 64 inputs each, with the 128-byte swizzle.
#pragma once

#include "../mma.cuh"
#include "../pipeline.cuh"

namespace half_tiles {

constexpr int ROW_WARPS = ROW_THREADS / 32;

// Joins a value from each warp of a row's block. `slots` is used once.
template <typename Join>
MF_DEVICE float acrossWarps(float own, float (&slots)[ROW_WARPS], Join join) {
  if (laneId() == 0) slots[threadIdx.x / 32] = own;
  __syncthreads();
  float all = slots[0];
#pragma unroll
  for (int i = 1; i < ROW_WARPS; i++) all = join(all, slots[i]);
  return all;
}

MF_DEVICE float largestOf(float4 v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

// The power of two at or below a positive float.
MF_DEVICE float binadeOf(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000); }

// Narrows the block's row of x. With a gain it is RMS-normed first.
MF_DEVICE void narrowRow(const float* rows, const float* gain, float epsilon, int inputs, void* narrowed,
                         float* factors) {
  __shared__ float slots[2][ROW_WARPS];
  const float* x = rows + size_t(blockIdx.x) * inputs;
  const auto gained = [&](int at) { return gain ? load4(x + at) * load4(gain + at) : load4(x + at); };
  float largest = 0x1p-100f, squares = 0.0f;
  for (int at = 4 * threadIdx.x; at < inputs; at += 4 * ROW_THREADS) {
    largest = fmaxf(largest, largestOf(gained(at)));
    squares = dot4(load4(x + at), load4(x + at), squares);
  }
  largest = acrossWarps(maxLanes(largest), slots[0], [](float a, float b) { return fmaxf(a, b); });
  // The largest value lands between 2^14 and 2^15.
  float factor = binadeOf(largest) * 0x1p-14f;
  const float inverse = 1.0f / factor;
  if (gain) {
    squares = acrossWarps(sumLanes(squares), slots[1], [](float a, float b) { return a + b; });
    factor *= rsqrtf(squares / inputs + epsilon);
  }
  if (threadIdx.x == 0) factors[blockIdx.x] = factor;
  uint2* to = static_cast<uint2*>(narrowed) + size_t(blockIdx.x) * (inputs / 4);
  for (int at = 4 * threadIdx.x; at < inputs; at += 4 * ROW_THREADS) {
    const float4 v = gained(at) * inverse;
    to[at / 4] = {packHalves(v.x, v.y), packHalves(v.z, v.w)};
  }
}

constexpr int LINEAR_THREADS = 2 * LINEAR_TILE;
constexpr int LINE_BYTES = 2 * STAGE_INPUTS, SIDE_BYTES = LINEAR_TILE * LINE_BYTES;

// Of the 16 bytes at `piece` of a row, from the start of a side.
MF_DEVICE uint32_t offsetOf(int row, int piece) { return row * LINE_BYTES + 16 * (piece ^ row % 8); }

// Starts copying one stage's part of the rows from `first` of an F16 [rows, inputs].
template <int ROWS = LINEAR_TILE, int THREADS = LINEAR_THREADS>
MF_DEVICE void fetchSide(char* to, const void* matrix, int first, int rows, int inputs, int step) {
  const int piece = threadIdx.x % 8, input = step * STAGE_INPUTS + 8 * piece;
#pragma unroll
  for (int i = 0; i < ROWS; i += THREADS / 8) {
    const int row = i + threadIdx.x / 8;
    if (i + THREADS / 8 > ROWS && row >= ROWS) break;
    const bool wanted = first + row < rows && input < inputs;
    const size_t at = wanted ? size_t(first + row) * inputs + input : 0;
    copy16(to + offsetOf(row, piece), static_cast<const half*>(matrix) + at, wanted);
  }
}

// sums += the warp's rows of x times every row of W, for the stage at this address.
MF_DEVICE void addStage(float (&sums)[LINEAR_TILE / 2], uint32_t stage, int warp) {
  constexpr int STEPS = STAGE_INPUTS / 16;
  const int lane = laneId();
  uint32_t a[STEPS][4];
#pragma unroll
  for (int s = 0; s < STEPS; s++) {
    const uint4 m = loadMatrices(stage + offsetOf(16 * warp + lane % 16, 2 * s + lane / 16));
    a[s][0] = m.x, a[s][1] = m.y, a[s][2] = m.z, a[s][3] = m.w;
  }
  const uint32_t weights = stage + SIDE_BYTES;
#if __CUDA_ARCH__ >= 900
  beginGroupMmas();
#pragma unroll
  for (int s = 0; s < STEPS; s++) startGroupMma<LINEAR_TILE>(sums, a[s], weights + 32 * s);
  finishGroupMmas(sums);
#else
#pragma unroll
  for (int s = 0; s < STEPS; s += 2) {
#pragma unroll
    for (int n = 0; n < LINEAR_TILE / 8; n++) {
      const uint4 b = loadMatrices(weights + 8 * n * LINE_BYTES + offsetOf(lane % 8, 2 * s + lane / 8));
      mmaHalves(sums + 4 * n, a[s], b.x, b.y);
      mmaHalves(sums + 4 * n, a[s + 1], b.z, b.w);
    }
  }
#endif
}

// Only Hopper has the shared memory for two blocks on an SM.
#if __CUDA_ARCH__ >= 900
constexpr int RESIDENT_BLOCKS = 2;
#else
constexpr int RESIDENT_BLOCKS = 1;
#endif

// The whole block calls this. Each warp gets 16 rows: sums[4 n + 2 h + i] is row lane / 4 + 8 h of them, at
// output 8 n + 2 (lane % 4) + i of the tile. Whatever lies past an edge arrives as zeros.
MF_DEVICE void sumTile(float (&sums)[LINEAR_TILE / 2], const void* narrowed, int firstRow, int rows,
                       const void* weights, int firstOutput, int outputs, int inputs) {
  constexpr int AHEAD = LINEAR_STAGES - 1;
  extern __shared__ __align__(128) char memory[];
  char* stages = memory + (-sharedAddress(memory) & 1023);
  const int warp = warpId(), steps = (inputs + STAGE_INPUTS - 1) / STAGE_INPUTS;
  const auto stageOf = [&](int step) { return stages + step % LINEAR_STAGES * 2 * SIDE_BYTES; };
  const auto fetch = [&](int step) {
    if (step < steps) {
      fetchSide(stageOf(step), narrowed, firstRow, rows, inputs, step);
      fetchSide(stageOf(step) + SIDE_BYTES, weights, firstOutput, outputs, inputs, step);
    }
    closeCopies();
  };
  for (int step = 0; step < AHEAD; step++) fetch(step);
  for (int step = 0; step < steps; step++) {
    awaitCopies<AHEAD - 1>();
    fenceCopies();
    __syncthreads();
    fetch(step + AHEAD);
    addStage(sums, sharedAddress(stageOf(step)), warp);
  }
}

}  // namespace half_tiles
