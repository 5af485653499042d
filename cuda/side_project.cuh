// norm_project on the spare blocks of a decode matmul, which takes the delta net's gates off the critical
// path.
//
// Work    A block copies the gain and SIDE_OUTPUTS rows of W to shared memory before the input exists. A warp
//         then takes one chunk of one row at a time, so that it waits for memory once for each.
// Sums    Over a chunk, then over the chunks in order, whatever the number of rows.
#pragma once

#include "pipeline.cuh"

// `memory` has room for SIDE_OUTPUTS + 1 rows of W, then SIDE_OUTPUTS + 1 sums for each chunk of each row.
MF_DEVICE void projectSide(const DecodeMatmulParams& p, int block, char* memory, FillBarrier& copied) {
  if (blockIdx.y > 0) return;
  constexpr int SUMS = SIDE_OUTPUTS + 1;  // The last is the sum of squares.
  constexpr int SLICES = K_TILE / 128;
  const int width = p.sideInputs, chunks = p.inputs / K_TILE, warp = warpId(), lane = laneId();
  const int first = block * SIDE_OUTPUTS, outputs = min(SIDE_OUTPUTS, int(p.sideOutputs) - first);
  float *gain = reinterpret_cast<float*>(memory), *weights = gain + width, *partials = gain + SUMS * width;
  if (warp == 0 && isFiller()) {
    copied.copy<true>(gain, p.sideGain, 4 * width);
    copied.copy<true>(weights, p.sideWeights + first * width, 4 * outputs * width);
    copied.seal(4 * (outputs + 1) * width);
  }
  awaitInputs();

  for (int unit = warp; unit < p.rows * chunks; unit += DECODE_WARPS) {
    const int start = unit % chunks * K_TILE + 4 * lane;
    const float* from = p.sideX + unit / chunks * width + start;
    float4 x[SLICES];
#pragma unroll
    for (int i = 0; i < SLICES; i++) x[i] = start + 128 * i < width ? load4(from + 128 * i) : splat4(0.0f);
    copied.wait(0);
    float sums[SUMS] = {};
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
      const int at = min(start + 128 * i, width - 4);
      const float4 scaled = x[i] * load4(gain + at);
#pragma unroll
      for (int o = 0; o < SIDE_OUTPUTS; o++) sums[o] = dot4(scaled, load4(weights + o * width + at), sums[o]);
      sums[SIDE_OUTPUTS] = dot4(x[i], x[i], sums[SIDE_OUTPUTS]);
    }
    sumEachOverLanes<32>(sums);
#pragma unroll
    for (int o = 0; o < SUMS; o++) {
      if (lane == 0) partials[unit * SUMS + o] = sums[o];
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < p.rows * SIDE_OUTPUTS; i += blockDim.x) {
    const int row = i / SIDE_OUTPUTS, o = i % SIDE_OUTPUTS;
    float sum = 0.0f, squares = 0.0f;
    for (int unit = row * chunks; unit < (row + 1) * chunks; unit++) {
      sum += partials[unit * SUMS + o];
      squares += partials[unit * SUMS + SIDE_OUTPUTS];
    }
    if (o < outputs)
      p.sideOut[row * p.sideOutputs + first + o] = sum * rsqrtf(__fdividef(squares, width) + p.sideEpsilon);
  }
}
