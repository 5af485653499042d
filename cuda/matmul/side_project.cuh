// norm_project on the spare blocks of a decode matmul, which takes the delta net's gates off the critical
// path.
//
// Work    A block copies the gain and SIDE_OUTPUTS rows of W to shared memory before the input exists. A warp
//         then takes one chunk of ROWS rows at a time, which share each read of W, and waits for memory once
//         for every AT_ONCE slices of 128 inputs.
// Sums    Over a chunk, then over the chunks in order, whatever the number of rows.
#pragma once

#include "../pipeline.cuh"

// Lanes 4 i to 4 i + 3 get the warp's sum of values[i]. At each of the first steps a lane hands over half of
// what it has left, so there are 9 shuffles and not 5 for each value.
template <int COUNT>
MF_DEVICE float sumOneOverLanes(const float (&values)[COUNT]) {
  float v[8];
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = values[min(i, COUNT - 1)];
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = laneId() & 4 * half;
#pragma unroll
    for (int i = 0; i < half; i++)
      v[i] = (upper ? v[i + half] : v[i]) + __shfl_xor_sync(ALL_LANES, upper ? v[i] : v[i + half], 4 * half);
  }
  return sumLanes<4>(v[0]);
}

// `memory` has room for SIDE_OUTPUTS + 1 rows of W, then SIDE_OUTPUTS + 1 sums for each chunk of each row.
template <int ROWS, int AT_ONCE>
MF_DEVICE void projectSide(const DecodeMatmulParams& p, int block, char* memory, FillBarrier& copied) {
  if (blockIdx.y > 0) return;
  constexpr int SUMS = SIDE_OUTPUTS + 1;  // The last is the sum of squares.
  const int width = p.sideInputs, chunks = p.inputs / K_TILE, warp = warpId(), lane = laneId();
  const int first = block * SIDE_OUTPUTS, outputs = min(SIDE_OUTPUTS, int(p.sideOutputs) - first);
  float *gain = reinterpret_cast<float*>(memory), *weights = gain + width, *partials = gain + SUMS * width;
  if (warp == 0 && isFiller()) {
    copied.copy<true>(gain, p.sideGain, 4 * width);
    copied.copy<true>(weights, p.sideWeights + first * width, 4 * outputs * width);
    copied.arriveExpecting(4 * (outputs + 1) * width);
  }
  awaitInputs();

#pragma unroll 1
  for (int unit = warp; unit < (p.rows + ROWS - 1) / ROWS * chunks; unit += blockDim.x / 32) {
    const int chunk = unit % chunks, firstRow = unit / chunks * ROWS;
    float sums[ROWS][SUMS] = {};
#pragma unroll 1
    for (int start = chunk * K_TILE + 4 * lane; start < (chunk + 1) * K_TILE; start += 128 * AT_ONCE) {
      float4 x[AT_ONCE][ROWS];
#pragma unroll
      for (int i = 0; i < AT_ONCE * ROWS; i++) {
        const int at = start + 128 * (i / ROWS), row = firstRow + i % ROWS;
        x[i / ROWS][i % ROWS] = at < width && row < p.rows ? load4(p.sideX + row * width + at) : splat4(0.0f);
      }
      copied.wait(0);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int at = min(start + 128 * i, width - 4);
        const float4 gains = load4(gain + at);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
          sums[r][SIDE_OUTPUTS] = dot4(x[i][r], x[i][r], sums[r][SIDE_OUTPUTS]);
          x[i][r] = x[i][r] * gains;
        }
#pragma unroll
        for (int o = 0; o < SIDE_OUTPUTS; o++) {
          const float4 w = load4(weights + o * width + at);
#pragma unroll
          for (int r = 0; r < ROWS; r++) sums[r][o] = dot4(x[i][r], w, sums[r][o]);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const float sum = sumOneOverLanes(sums[r]);
      if (lane % 4 == 0 && lane / 4 < SUMS && firstRow + r < p.rows)
        partials[((firstRow + r) * chunks + chunk) * SUMS + lane / 4] = sum;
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
