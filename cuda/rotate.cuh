// How a rotation rounds a group to integers, and finds a norm's mean square.
#pragma once

#include "hadamard.cuh"

namespace rotate {

// `squares` has each warp's sum.
MF_DEVICE float meanSquare(const float* squares, int warps, uint32_t width) {
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < CHUNK_GROUPS; warp++) sum += warp < warps ? squares[warp] : 0.0f;
  return __fdividef(sum, width);
}

// A lane's part of a warp's group, as a ColumnChunk holds it.
struct Rounded {
  uint32_t quads[2];  // The second has the low bytes, at `exact`.
  float step;
  int sum;  // CODE_UNIT times the sum of the group's bytes, at `fast`.
};

MF_DEVICE uint32_t packBytes(const int (&q)[4]) {
  return (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | uint32_t(q[3]) << 24;
}

// Divides a warp's group, which lacks `factor`, by the step of its integers. Returns the step over CODE_UNIT.
template <bool EXACT>
MF_DEVICE float divideByStep(float4& v, float factor) {
  // As integers, so that a NaN is the largest, and reaches the matmul through the scale.
  const auto size = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
  const float largest = __uint_as_float(
      __reduce_max_sync(ALL_LANES, max(max(size(v.x), size(v.y)), max(size(v.z), size(v.w)))));
  constexpr float LIMIT = EXACT ? 127 * 256 + 127 : 127;
  v = v * (largest > 1e-30f ? __fdividef(LIMIT, largest) : 0.0f);
  return largest * (1.0f / LIMIT) * factor * (1.0f / CODE_UNIT);
}

// Rounds such a group.
template <bool EXACT>
MF_DEVICE Rounded quantise(float4 v, float factor) {
  const float step = divideByStep<EXACT>(v, factor);
  const int q[4] = {__float2int_rn(v.x), __float2int_rn(v.y), __float2int_rn(v.z), __float2int_rn(v.w)};
  if constexpr (EXACT) {
    int high[4], low[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      high[i] = (q[i] + 128) >> 8;
      low[i] = q[i] - 256 * high[i];
    }
    return {{packBytes(high), packBytes(low)}, step};
  } else {
    return {{packBytes(q)}, step, CODE_UNIT * __reduce_add_sync(ALL_LANES, q[0] + q[1] + q[2] + q[3])};
  }
}

}  // namespace rotate
