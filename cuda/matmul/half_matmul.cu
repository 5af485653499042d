// half_repack, half_embed, half_narrow, half_decode_N and half_prefill: the ops of BF16 and F16 models.
//
// Shapes  See src/graph/half-ops.ts.
// Layout  Weights are row-major F16, with a scale for each row. In a gate/up matrix each eight gate rows are
//         followed by their up rows. Activations: see half_tiles.cuh.
// Work    half_repack, half_embed, half_narrow: a block for a row.
//         half_decode_N: a block for 16 rows of weights and up to 8 N of x. Weights go from memory straight
//         into the A operand. Chunk c of 64 inputs belongs to warp c % HALF_WARPS, and the warps' sums meet
//         in one order, so a row has the same bits at any N. half_prefill: a block for LINEAR_TILE outputs at
//         y and as many rows at x.
// Bound   half_decode: memory, 2 bytes a weight. half_prefill: the tensor cores.
// Oracle  src/graph/reference/half.ts.

#include "half_tiles.cuh"

namespace half_matmul {

using namespace half_tiles;

constexpr int CHUNK = 64;

__global__ void __launch_bounds__(ROW_THREADS) repack(HalfRepackParams p) {
  __shared__ float slots[ROW_WARPS];
  startNext();
  awaitInputs();
  const uint32_t stored = blockIdx.x;
  const uint32_t row = p.gateUp ? stored / 8 % 2 * (p.rows / 2) + stored / 16 * 8 + stored % 8 : stored;
  const uint32_t* from = reinterpret_cast<const uint32_t*>(p.source + size_t(row) * p.inputs);
  const auto pairAt = [&](int at) {
    const uint32_t word = from[at];
    return p.isBf16 ? float2{__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)}
                    : __half22float2(asHalves(word));
  };
  float largest = 0x1p-100f;
  for (int at = threadIdx.x; at < p.inputs / 2; at += ROW_THREADS)
    largest = fmaxf(largest, fmaxf(fabsf(pairAt(at).x), fabsf(pairAt(at).y)));
  largest = acrossWarps(maxLanes(largest), slots, [](float a, float b) { return fmaxf(a, b); });
  // The largest weight lands between 2^15 and 2^16, where both formats' values are below F16's greatest.
  const float scale = binadeOf(largest) * 0x1p-15f, inverse = 1.0f / scale;
  if (threadIdx.x == 0) p.scales[stored] = scale;
  uint32_t* to = reinterpret_cast<uint32_t*>(p.weights + size_t(stored) * p.inputs);
  for (int at = threadIdx.x; at < p.inputs / 2; at += ROW_THREADS)
    to[at] = packHalves(pairAt(at).x * inverse, pairAt(at).y * inverse);
}

__global__ void __launch_bounds__(ROW_THREADS) embed(HalfEmbedParams p) {
  startNext();
  awaitInputs();
  const int token = p.tokens[blockIdx.x];
  const half* from = reinterpret_cast<const half*>(p.weights) + size_t(token) * p.width;
  for (int at = threadIdx.x; at < p.width; at += ROW_THREADS)
    p.out[size_t(blockIdx.x) * p.width + at] = __half2float(from[at]) * p.scales[token];
}

__global__ void __launch_bounds__(ROW_THREADS) narrow(HalfMatmulParams p) {
  startNext();
  awaitInputs();
  narrowRow(p.x, p.hasNorm ? p.gain : nullptr, p.epsilon, p.inputs, p.narrowed, p.factors);
}

// Finishes one row of x for stored rows `stored` and `stored` + 8, where `stored` % 16 < 8.
MF_DEVICE void storePair(const HalfMatmulParams& p, int row, int stored, float first, float second) {
  if (stored >= (p.outputs + 15) / 16 * 16) return;
  const float factor = p.factors[row];
  first = first * p.scales[stored] * factor;
  second = second * p.scales[stored + 8] * factor;
  const auto put = [&](int column, int width, float y) {
    const size_t at = size_t(row) * width + column;
    if (column < width) p.out[at] = p.hasResidual ? p.residual[at] + y : y;
  };
  if (p.gateUp) {
    put(stored / 16 * 8 + stored % 8, p.outputs / 2, silu(first) * second);
  } else {
    put(stored, p.outputs, first);
    put(stored + 8, p.outputs, second);
  }
}

// A lane's share of a chunk: 8 inputs from each half of it, in rows g and g + 8.
struct Chunk {
  uint4 pieces[2][2];
};

template <int BANDS>
__global__ void __launch_bounds__(32 * HALF_WARPS) decode(HalfMatmulParams p) {
  constexpr int AHEAD = BANDS <= 2 ? 4 : 2;
  __shared__ float4 partials[HALF_WARPS][BANDS][32];
  startNext();
  const int warp = warpId(), g = laneId() / 4, t = laneId() % 4, chunks = p.inputs / CHUNK,
            pieces = p.inputs / 8, firstRow = 8 * BANDS * blockIdx.y;
  const uint4* weights = reinterpret_cast<const uint4*>(p.weights) + size_t(16 * blockIdx.x + g) * pieces + t;
  const auto fetch = [&](Chunk& into, int chunk) {
    if (chunk >= chunks) return;
#pragma unroll
    for (int i = 0; i < 4; i++)
      into.pieces[i / 2][i % 2] = __ldcs(weights + i % 2 * 8 * pieces + 8 * chunk + i / 2 * 4);
  };
  Chunk ring[AHEAD];
#pragma unroll
  for (int i = 0; i < AHEAD; i++) fetch(ring[i], warp + i * HALF_WARPS);
  awaitInputs();

  float sums[BANDS][4] = {};
  for (int lap = warp; lap < chunks; lap += AHEAD * HALF_WARPS) {
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      const int chunk = lap + i * HALF_WARPS;
      if (chunk >= chunks) break;
#pragma unroll
      for (int side = 0; side < 2; side++) {
        // Both operands take their inputs in the order in which they lie, which no sum depends on.
        const uint4 low = ring[i].pieces[side][0], high = ring[i].pieces[side][1];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
          const size_t row = min(firstRow + 8 * band + g, int(p.rows) - 1);
          const uint4 x = static_cast<const uint4*>(p.narrowed)[row * pieces + 8 * chunk + 4 * side + t];
          mmaHalves(sums[band], {low.x, high.x, low.y, high.y}, x.x, x.y);
          mmaHalves(sums[band], {low.z, high.z, low.w, high.w}, x.z, x.w);
        }
      }
      fetch(ring[i], chunk + AHEAD * HALF_WARPS);
    }
  }
#pragma unroll
  for (int band = 0; band < BANDS; band++)
    partials[warp][band][laneId()] = {sums[band][0], sums[band][1], sums[band][2], sums[band][3]};
  __syncthreads();
  if (warp >= BANDS) return;
  float4 total = partials[0][warp][laneId()];
#pragma unroll
  for (int other = 1; other < HALF_WARPS; other++) total = total + partials[other][warp][laneId()];
  const int row = firstRow + 8 * warp + 2 * t, stored = 16 * blockIdx.x + g;
  if (row < p.rows) storePair(p, row, stored, total.x, total.z);
  if (row + 1 < p.rows) storePair(p, row + 1, stored, total.y, total.w);
}

__global__ void __launch_bounds__(LINEAR_THREADS, RESIDENT_BLOCKS) prefill(HalfMatmulParams p) {
  startNext();
  const int firstRow = blockIdx.x * LINEAR_TILE, firstOutput = blockIdx.y * LINEAR_TILE;
  awaitInputs();
  float sums[LINEAR_TILE / 2] = {};
  sumTile(sums, p.narrowed, firstRow, p.rows, p.weights, firstOutput, (p.outputs + 15) / 16 * 16, p.inputs);
  const int warp = warpId();
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int row = firstRow + 16 * warp + 8 * h + laneId() / 4;
    if (row >= p.rows) continue;
#pragma unroll
    for (int n = 0; n < LINEAR_TILE / 8; n += 2) {
#pragma unroll
      for (int i = 0; i < 2; i++)
        storePair(p, row, firstOutput + 8 * n + 2 * (laneId() % 4) + i, sums[4 * n + 2 * h + i],
                  sums[4 * n + 4 + 2 * h + i]);
    }
  }
}

MF_KERNEL("half_repack", repack);
MF_KERNEL("half_embed", embed);
MF_KERNEL("half_narrow", narrow);
MF_KERNEL("half_decode_1", decode<1>);
MF_KERNEL("half_decode_2", decode<2>);
MF_KERNEL("half_decode_4", decode<4>);
MF_KERNEL("half_decode_8", decode<8>);
MF_KERNEL("half_prefill", prefill);

}  // namespace half_matmul
