#pragma once

#include "common.cuh"

// One warp computes ROWS x OUTPUTS entries of W norm(x), its lanes dividing the inputs. An entry's arithmetic
// does not depend on the tile's size.
template <int ROWS, int OUTPUTS, int UNROLL>
MF_DEVICE void normProjectTile(const NormProjectParams& p, int firstRow, int firstOutput) {
  float sums[ROWS][OUTPUTS] = {}, squares[ROWS] = {};
#pragma unroll UNROLL
  for (int at = 4 * laneId(); at < p.inputs; at += 4 * 32) {
    const float4 gain = load4(p.gain + at);
    float4 x[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      x[r] = load4(p.x + size_t(min(firstRow + r, p.rows - 1)) * p.inputs + at);
      squares[r] = dot4(x[r], x[r], squares[r]);
      x[r] = x[r] * gain;
    }
#pragma unroll
    for (int o = 0; o < OUTPUTS; o++) {
      const float4 w = load4(p.weights + size_t(min(firstOutput + o, p.outputs - 1)) * p.inputs + at);
#pragma unroll
      for (int r = 0; r < ROWS; r++) sums[r][o] = dot4(x[r], w, sums[r][o]);
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const float factor = rsqrtf(sumLanes(squares[r]) / p.inputs + p.epsilon);
#pragma unroll
    for (int o = 0; o < OUTPUTS; o++) {
      const float sum = sumLanes(sums[r][o]);
      if (laneId() == 0 && firstRow + r < p.rows && firstOutput + o < p.outputs) {
        p.out[(firstRow + r) * p.outputs + firstOutput + o] = sum * factor;
      }
    }
  }
}
