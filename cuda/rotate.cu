// rotate: out = H(signs * prologue(x)), in the layout that a product reads (layout.cuh).
//
// Work    Decode: one block per chunk of a row. Prefill: one block per row, one warp per chunk. A norm's
//         factor is applied after the transform, which is linear, so the two share one barrier.
// Rounds  Decode: each group of 128 to integers up to 127 (fast) or 32639 (exact). Prefill: to F16.
// Bound   Decode: latency. Prefill: bandwidth, 6 bytes an entry.

#include "hadamard.cuh"

namespace rotate {

// The signs and the gain of the four entries from `at`.
MF_DEVICE float4 weightsAt(const RotateColumnsParams& p, int at) {
  const float4 signs = load4(p.signs + at);
  if (p.prologue == PROLOGUE_NONE) return signs;
  return signs * load4(p.gain + (p.prologue == PROLOGUE_NORM ? at : at % DELTA_HEAD));
}

// Four entries of the input, with the part of a gated head norm that is not a weight. A warp holds one head.
MF_DEVICE float4 inputAt(const RotateColumnsParams& p, int row, int at) {
  const float4 v = load4(p.x + size_t(row) * p.width + at);
  if (p.prologue != PROLOGUE_GATED_HEAD_NORM) return v;
  const float4 gate = load4(p.gate + size_t(row + 1) * p.gateStride - p.width + at);
  return v * silu(gate) * rsqrtf(sumLanes(dot4(v, v)) / DELTA_HEAD + p.epsilon);
}

// HADAMARD_SCALE, over the row's RMS if it is normed. `squares` has each warp's sum.
MF_DEVICE float rowFactor(const RotateColumnsParams& p, const float* squares, int warps) {
  if (p.prologue != PROLOGUE_NORM) return HADAMARD_SCALE;
  float sum = 0.0f;
  for (int warp = 0; warp < warps; warp++) sum += squares[warp];
  return HADAMARD_SCALE * rsqrtf(__fdividef(sum, p.width) + p.epsilon);
}

MF_DEVICE void sumSquares(const RotateColumnsParams& p, int row, float* squares) {
  if (p.prologue != PROLOGUE_NORM) return;
  const float* x = p.x + size_t(row) * p.width;
  constexpr int AT_ONCE = 5;
  float sum = 0.0f;
  for (int first = 4 * threadIdx.x; first < p.width; first += AT_ONCE * 4 * blockDim.x) {
    float4 v[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int at = first + i * 4 * blockDim.x;
      v[i] = at < p.width ? load4(x + at) : splat4(0.0f);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) sum += dot4(v[i], v[i]);
  }
  sum = sumLanes(sum);
  if (laneId() == 0) squares[threadIdx.x / 32] = sum;
}

MF_DEVICE void storeColumn(const RotateColumnsParams& p, int column, const int (&q)[4], float scale) {
  const ColumnChunk layout{int(p.columns)};
  const int pass = column / layout.columns, group = threadIdx.x / 32, s = laneId() / 4, t = laneId() % 4;
  char* chunk = static_cast<char*>(p.out) + size_t(pass * gridDim.x + blockIdx.x) * layout.bytes();
  column %= layout.columns;
  const uint32_t bytes = (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | uint32_t(q[3]) << 24;
  reinterpret_cast<uint32_t*>(chunk + layout.quadsAt(group, s % 4 / 2, column, t))[2 * (s % 2) + s / 4] =
      bytes;
  const int sum = __reduce_add_sync(ALL_LANES, q[0] + q[1] + q[2] + q[3]);
  if (laneId() == 0) {
    *reinterpret_cast<ColumnTerms*>(chunk + layout.termsAt(group, column)) = {scale / CODE_UNIT,
                                                                              -CODE_UNIT * sum};
  }
}

template <bool EXACT>
__global__ void __maxnreg__(48) forDecode(RotateColumnsParams p) {
  __shared__ float squares[CHUNK_GROUPS];
  startNext();
  const int row = blockIdx.y, at = blockIdx.x * HADAMARD_BLOCK + 4 * threadIdx.x;
  const float4 weights = weightsAt(p, at);
  awaitInputs();
  const float4 input = inputAt(p, row, at);
  sumSquares(p, row, squares);
  const float4 v = transformInBlock(input * weights);

  // As integers, so that a NaN is the largest, and reaches the product through the scale.
  const auto size = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
  const float largest = __uint_as_float(
      __reduce_max_sync(ALL_LANES, max(max(size(v.x), size(v.y)), max(size(v.z), size(v.w)))));
  constexpr float LIMIT = EXACT ? 127 * 256 + 127 : 127;
  const float4 scaled = v * (largest > 1e-30f ? __fdividef(LIMIT, largest) : 0.0f);
  const int q[4] = {__float2int_rn(scaled.x), __float2int_rn(scaled.y), __float2int_rn(scaled.z),
                    __float2int_rn(scaled.w)};
  const float scale = largest * (1.0f / LIMIT) * rowFactor(p, squares, CHUNK_GROUPS);
  if constexpr (EXACT) {
    int high[4], low[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      high[i] = (q[i] + 128) >> 8;
      low[i] = q[i] - 256 * high[i];
    }
    storeColumn(p, 2 * row, high, scale);
    storeColumn(p, 2 * row + 1, low, scale);
  } else {
    storeColumn(p, row, q, scale);
  }
}

__global__ void __launch_bounds__(192) forPrefill(RotateColumnsParams p) {
  __shared__ float squares[CHUNK_GROUPS];
  startNext();
  awaitInputs();
  const int row = blockIdx.x, warps = blockDim.x / 32, s = laneId() / 4, t = laneId() % 4;
  sumSquares(p, row, squares);
  __syncthreads();
  const float factor = rowFactor(p, squares, warps);
  for (int chunk = warpId(); chunk < p.width / HADAMARD_BLOCK; chunk += warps) {
    const int first = chunk * HADAMARD_BLOCK + 4 * laneId();
    float4 v[CHUNK_GROUPS];
    // Apart, so that the loads of the common case are issued together.
    if (p.prologue == PROLOGUE_GATED_HEAD_NORM) {
#pragma unroll
      for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = inputAt(p, row, first + i * GROUP);
    } else {
#pragma unroll
      for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = inputAt(p, row, first + i * GROUP);
    }
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = v[i] * weightsAt(p, first + i * GROUP);
    transformInWarp(v);
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) {
      // Neighbouring lanes swap a word, so that each stores eight adjacent bytes.
      const float4 y = v[i] * factor;
      const uint32_t even = packHalves(y.x, y.z), odd = packHalves(y.y, y.w);
      const uint32_t swapped = __shfl_xor_sync(ALL_LANES, t % 2 ? even : odd, 1);
      const size_t slab = 2 * (chunk * CHUNK_GROUPS + i) + s / 4;
      char* piece = static_cast<char*>(p.out) + slab * p.rows * SLAB_ROW_BYTES +
                    swizzledPiece(row, 2 * (s % 4) + t % 2);
      reinterpret_cast<uint2*>(piece)[t / 2] = t % 2 ? uint2{swapped, odd} : uint2{even, swapped};
    }
  }
}

MF_KERNEL("rotate_fast", forDecode<false>);
MF_KERNEL("rotate_exact", forDecode<true>);
MF_KERNEL("rotate_prefill", forPrefill);

}  // namespace rotate
