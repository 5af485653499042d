// affine_matmul: out = residual + W x, or silu(gate) * up, with W in affine groups of 4 or 8 bits.
//
// Work    A block takes 8 OPERANDS rows, and an even share of the tiles. Its warps divide the slices. Each
//         holds a slice of x in registers, copies its tiles through a ring of its own, and keeps their sums
//         in shared memory, so that the loop stays short enough for the instruction cache. One more warp
//         prefetches.
// Sums    Codes are never scaled: a nibble under the exponent of 128 is the BF16 128 + nibble, and each
//         group's sums are put right afterwards. A byte is two nibbles, which meet x and 16 x.
// Bound   Memory bandwidth, and in a matrix of few outputs the L2 cache's, since every block reads all of x.
//         So x comes as BF16 (narrowed.cuh).

#include "../pipeline.cuh"
#include "affine_prefetch.cuh"
#include "narrowed.cuh"

namespace affine_matmul {

constexpr int STAGES = AFFINE_STAGES;
constexpr uint32_t BRAIN_128S = 0x43004300, BRAIN_ONES = 0x3f803f80, BRAIN_16S = 0x41804180;

// For an input whose own kernel does not do this. The grid is [runs of 1,024 inputs, rows].
__global__ void __launch_bounds__(256) narrow(AffineMatmulParams p) {
  startNext();
  const uint32_t first = 4 * (blockIdx.x * blockDim.x + threadIdx.x), row = blockIdx.y;
  awaitInputs();
  if (first < p.inputs) storeNarrowed(p.narrowed, p.inputs, row, first, load4(p.x + row * p.inputs + first));
}

// Nibbles i and i + 4 of a word.
MF_DEVICE uint32_t nibbles(uint32_t word, int i) {
  uint32_t pair;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(word >> 4 * i), "r"(BRAIN_128S));
  return pair;
}

MF_DEVICE uint32_t times16(uint32_t brains) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(brains) : "r"(BRAIN_16S), "r"(0));
  return brains;
}

// A lane's runs of a slice.
template <typename Record, int OPERANDS>
struct Loaded {
  uint2 runs[OPERANDS][Record::INPUTS / 16];

  MF_DEVICE void load(const AffineMatmulParams& p, int slice) {
    const uint32_t first = slice * Record::INPUTS;
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
      const uint4* from =
          static_cast<const uint4*>(p.narrowed) + (OPERANDS * blockIdx.x + n) * p.inputs + first + laneId();
#pragma unroll
      for (int run = 0; run < Record::INPUTS / 16; run += 2) {
        const uint4 pair = run < 8 || first + 16 * run < p.inputs ? from[16 * run] : uint4{};
        runs[n][run] = make_uint2(pair.x, pair.y), runs[n][run + 1] = make_uint2(pair.z, pair.w);
      }
    }
  }
};

// The same as operands: for each piece, what meets the low nibbles and what meets the high ones.
template <typename Record, int OPERANDS>
struct Inputs {
  static constexpr int EACH = Record::PIECES / Record::GROUPS;
  uint2 x[OPERANDS][Record::PIECES][2];
  float2 totals[OPERANDS][Record::GROUPS];

  MF_DEVICE explicit Inputs(const Loaded<Record, OPERANDS>& loaded) {
#pragma unroll
    for (int i = 0; i < OPERANDS * Record::GROUPS; i++) {
      const int n = i / Record::GROUPS, group = i % Record::GROUPS;
      float sums[4] = {};
#pragma unroll
      for (int piece = group * EACH; piece < (group + 1) * EACH; piece++) {
        const uint2 low = x[n][piece][0] = loaded.runs[n][Record::RUNS * piece];
        x[n][piece][1] = Record::RUNS == 1 ? uint2{times16(low.x), times16(low.y)}
                                           : loaded.runs[n][Record::RUNS * (piece + 1) - 1];
#pragma unroll
        for (const uint2 b : x[n][piece])
          mmaBrains(sums, {BRAIN_ONES, BRAIN_ONES, BRAIN_ONES, BRAIN_ONES}, b.x, b.y);
      }
      totals[n][group] = {sums[0], sums[1]};
    }
  }

  MF_DEVICE void addTile(float4 (&sums)[OPERANDS], const Record& record) const {
#pragma unroll
    for (int group = 0; group < Record::GROUPS; group++) {
      float d[OPERANDS][4] = {};
#pragma unroll
      for (int pair = group * EACH / 2; pair < (group + 1) * EACH / 2; pair++) {
        const uint4 words = *reinterpret_cast<const uint4*>(record.codes[pair][laneId()]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const uint32_t upper = i < 2 ? words.x : words.z, lower = i < 2 ? words.y : words.w, high = i % 2;
          const uint32_t a[4] = {nibbles(upper, high), nibbles(lower, high), nibbles(upper, 2 + high),
                                 nibbles(lower, 2 + high)};
#pragma unroll
          for (int n = 0; n < OPERANDS; n++)
            mmaBrains(d[n], a, x[n][2 * pair + i / 2][high].x, x[n][2 * pair + i / 2][high].y);
        }
      }
      const float4 terms = *reinterpret_cast<const float4*>(record.terms[group][laneId() / 4]);
#pragma unroll
      for (int i = 0; i < 4 * OPERANDS; i++) {
        const float scale = i % 4 < 2 ? terms.x : terms.z, bias = i % 4 < 2 ? terms.y : terms.w;
        const float offset = fmaf(-128.0f, scale, Record::RUNS == 1 ? bias * (1.0f / 17) : bias);
        float& sum = (&sums[i / 4].x)[i % 4];
        sum = fmaf(scale, d[i / 4][i % 4], fmaf(offset, (&totals[i / 4][group].x)[i % 2], sum));
      }
    }
  }
};

// Stores a lane's sums of a tile for eight rows, as an mma leaves them.
MF_DEVICE void store(const AffineMatmulParams& p, float4 sums, int tile, int firstRow) {
  const uint32_t width = p.gateUp ? p.outputs / 2 : p.outputs;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t row = firstRow + 2 * (laneId() % 4) + i % 2,
                   output = (p.gateUp ? 8 : 16) * tile + 8 * (i / 2) + laneId() / 4,
                   at = row * width + output;
    if (row >= p.rows || output >= width || (p.gateUp && i >= 2)) continue;
    const float sum = (&sums.x)[i];
    const float value =
        p.gateUp ? silu(sum) * (&sums.z)[i % 2] : sum + (p.hasResidual ? p.residual[at] : 0.0f);
    p.out[at] = value;
    if (p.narrows) storeNarrowed(p.narrowedOut, width, row, output, value);
  }
}

// Shared memory has each warp's ring, and then sums as [tile][operand][warp][lane].
template <int BITS, int OPERANDS>
__global__ void __launch_bounds__(32 * (WARPS + 1), 1) kernel(const __grid_constant__ AffineMatmulParams p) {
  using Record = AffineRecord<BITS>;
  extern __shared__ __align__(128) char memory[];
  __shared__ FillBarrier barriers[WARPS * STAGES];
  __shared__ Barrier done;
  startNext();
  if (threadIdx.x == 0) done.init(1);
  FillBarrier::initEach(barriers, 1);
  const uint32_t tiles = (p.outputs + 15) / 16, firstTile = blockIdx.y * tiles / gridDim.y;
  const int warp = warpId(), count = (blockIdx.y + 1) * tiles / gridDim.y - firstTile,
            slices = (p.inputs + Record::INPUTS - 1) / Record::INPUTS;
  if (warp == WARPS) {
    if (isLeader()) prefetchWeights<Record>(p, tiles, slices, &done);
    return;
  }
  Record* ring = reinterpret_cast<Record*>(memory) + warp * STAGES;
  FillBarrier* filled = barriers + warp * STAGES;
  auto* allSums = reinterpret_cast<float4(*)[WARPS][32]>(memory + WARPS * STAGES * sizeof(Record));

  int nextTile = 0, nextSlice = warp;
  const auto fetch = [&](int stage) {
    const Record* from =
        reinterpret_cast<const Record*>(p.data) + (firstTile + nextTile) * slices + nextSlice;
    if (nextSlice < slices && isFiller()) {
      filled[stage].copy<OPERANDS == 1>(ring + stage, from, sizeof(Record));
      filled[stage].arriveExpecting(sizeof(Record));
    }
    if (++nextTile == count) nextTile = 0, nextSlice += WARPS;
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++) fetch(stage);
  for (int i = 0; i < count * OPERANDS; i++) allSums[i][warp][laneId()] = splat4(0.0f);
  awaitInputs();

  Cursor cursor;
  Loaded<Record, OPERANDS> loaded;
  if (warp < slices) loaded.load(p, warp);
#pragma unroll 1
  for (int slice = warp; slice < slices; slice += WARPS) {
    const Inputs<Record, OPERANDS> inputs(loaded);
    if (slice + WARPS < slices) loaded.load(p, slice + WARPS);
#pragma unroll 1
    for (int tile = 0; tile < count; tile++, cursor.advance(STAGES)) {
      float4 sums[OPERANDS];
#pragma unroll
      for (int n = 0; n < OPERANDS; n++) sums[n] = allSums[tile * OPERANDS + n][warp][laneId()];
      filled[cursor.stage].wait(cursor.parity);
      inputs.addTile(sums, ring[cursor.stage]);
#pragma unroll
      for (int n = 0; n < OPERANDS; n++) allSums[tile * OPERANDS + n][warp][laneId()] = sums[n];
      // The sums have used all that was read from the stage, so it can be filled again.
      __syncwarp();
      fetch(cursor.stage);
    }
  }

  asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory");
  if (threadIdx.x == 0) done.arrive();
  for (int i = warp; i < count * OPERANDS; i += WARPS) {
    float4 total = splat4(0.0f);
#pragma unroll
    for (int from = 0; from < WARPS; from++) total = total + allSums[i][from][laneId()];
    store(p, total, firstTile + i / OPERANDS, 8 * (OPERANDS * blockIdx.x + i % OPERANDS));
  }
}

MF_KERNEL("affine_narrow", narrow);
MF_KERNEL("affine_matmul_4_1", kernel<4, 1>);
MF_KERNEL("affine_matmul_8_1", kernel<8, 1>);
MF_KERNEL("affine_matmul_4_2", kernel<4, 2>);
MF_KERNEL("affine_matmul_8_2", kernel<8, 2>);

}  // namespace affine_matmul
