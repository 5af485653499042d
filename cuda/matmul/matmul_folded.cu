// matmul_folded: matmul_prefill in int8, with each group's scale folded into its weights.
//
// Rounds  A row of weights has one unit, a 127th of its largest scale, and each of its scales becomes a whole
//         number m of units. A weight is then the byte -m, 0 or m. A token's activations share one step.
// Work    A job is 64 GROUPS outputs x TOKENS rows, over one split of the inputs, and blocks take jobs in
//         turn. Each warp reads its tile's codes straight into registers, where a byte permute expands them.
//         Activations pass through a ring in shared memory. If there are splits, `finish` adds them.
// Sums    Exact integers, so neither the tile nor the split changes a bit. 32 bits hold 133,000 inputs.
// Bound   Tensor cores: 2 operations a weight for each row.

#include "../pipeline.cuh"
#include "group_mma.cuh"
#include "prefill_tile.cuh"

namespace matmul_folded {

constexpr float LEVELS = 127.0f;

// Writes each row's largest scale, and sets `refused` unless the matrix can be folded. One warp per tile.
template <typename R>
__global__ void survey(SurveyParams p) {
  awaitInputs();
  constexpr uint32_t MAGNITUDES = 0x7fff7fff, ONES = 0x00010001;
  const TileRecords<R> tile(p, blockIdx.x);
  // F16 magnitudes order as integers. Less one, a zero wraps round and so is never the smallest.
  uint32_t largest = 0, belowSmallest = ~0u, twos = 0;
#pragma unroll 8
  for (int group = 0; group < p.inputs / GROUP; group++) {
    const GroupWeights w = tile.read(group);
    const uint4 c = R::codesOf(w.codes);
    twos |= (c.x >> 1 & ~c.x) | (c.y >> 1 & ~c.y) | (c.z >> 1 & ~c.z) | (c.w >> 1 & ~c.w);
    largest = __vmaxu2(largest, asWord(w.scales) & MAGNITUDES);
    belowSmallest = __vminu2(belowSmallest, __vsub2(asWord(w.scales) & MAGNITUDES, ONES));
  }
  const float2 most = __half22float2(asHalves(largest));
  const float2 least = __half22float2(asHalves(__vadd2(belowSmallest, ONES)));
  const auto fits = [](float most, float least) { return most < INFINITY && most <= MAX_SPREAD * least; };
  if (twos & LOW_BITS || !fits(most.x, least.x) || !fits(most.y, least.y)) *p.refused = 1;
  if (laneId() % 4 == 0) p.largest[8 * blockIdx.x + laneId() / 4] = largest;
}

// The largest scales of the lane's two rows.
MF_DEVICE float2 largestOf(const FoldedMatmulParams& p, int tile) {
  return __half22float2(asHalves(p.largest[8 * min(tile, int(p.outputs - 1) / TILE_ROWS) + laneId() / 4]));
}

MF_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// The weights of the stored codes 0, 1 and 3, as those bytes of a word: 0, -m and m. Selector A spreads the
// top bit of byte 2, which is clear.
MF_DEVICE uint32_t tableOf(float scale, float perUnit) {
  return permute(__float_as_uint(fmaf(scale, perUnit, ROUNDER)),
                 __float_as_uint(fmaf(-scale, perUnit, ROUNDER)), 0x0A4A);
}

// Expands STEPS runs of 32 inputs from `first`, in the order that the activations have (layout.cuh).
template <int STEPS>
MF_DEVICE void expand(uint32_t (&a)[STEPS][4], int first, uint4 codes, const uint32_t (&tables)[2]) {
  const uint32_t words[2][2] = {{codes.x, codes.y}, {codes.z, codes.w}};
#pragma unroll
  for (int s = 0; s < STEPS; s += 2) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // As an instruction, or the compiler would mask each half apart.
      uint32_t selectors;
      asm("lop3.b32 %0, %1, 0x33333333, 0, 0xC0;"
          : "=r"(selectors)
          : "r"(words[i % 2][(first + s) / 2] >> 2 * (i / 2)));
      a[s][i] = permute(tables[i % 2], 0, selectors);
      a[s + 1][i] = permute(tables[i % 2], 0, selectors >> 16);
    }
  }
}

// sums += those weights times their part of a slab of activations. On Hopper `meanwhile` runs during the
// matmuls.
template <int TOKENS, int STEPS, typename Work>
MF_DEVICE void addSteps(int (&sums)[TOKENS / 2], uint32_t (&a)[STEPS][4], int first, uint32_t slab,
                        Work meanwhile) {
#if __CUDA_ARCH__ >= 900
#pragma unroll
  for (int s = 0; s < STEPS; s++) holdRegisters(a[s]);
  beginGroupMmas();
#pragma unroll
  for (int s = 0; s < STEPS; s++) startGroupMma<TOKENS>(sums, a[s], describeOperand(slab) + 2 * (first + s));
  closeGroupMmas();
  meanwhile();
  awaitGroupMmas<0>(sums);
#else
  meanwhile();
#pragma unroll
  for (int s = 0; s < STEPS; s += 2) {
    const uint32_t from = slab + swizzledPiece(laneId() % 8, 2 * (first + s) + laneId() / 8);
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n++) {
      const uint4 b = loadMatrices(from + 8 * n * SLAB_ROW_BYTES);
      mmaBytes(reinterpret_cast<int (&)[4]>(sums[4 * n]), a[s], b.x, b.y);
      mmaBytes(reinterpret_cast<int (&)[4]>(sums[4 * n]), a[s + 1], b.z, b.w);
    }
  }
#endif
}

template <int TOKENS>
MF_DEVICE void scaleAndStore(const FoldedMatmulParams& p, const int* sums, int tile, int firstRow) {
  const float2 largest = largestOf(p, tile);
  const float units[2] = {largest.x * (1.0f / LEVELS), largest.y * (1.0f / LEVELS)};
  const float2* steps =
      reinterpret_cast<const float2*>(stepsOf(p.x, p.rows, p.inputs) + firstRow) + laneId() % 4;
  float scaled[TOKENS / 2];
#pragma unroll
  for (int n = 0; n < TOKENS / 8; n++) {
    const float2 step = firstRow + 8 * n < p.rows ? steps[4 * n] : float2{};
#pragma unroll
    for (int i = 0; i < 4; i++)
      scaled[4 * n + i] = sums[4 * n + i] * units[i / 2] * (i % 2 ? step.y : step.x);
  }
  storeTile<TOKENS>(p, scaled, tile, firstRow);
}

// The lane's sums of one split, for a tile and eight rows.
MF_DEVICE int4* partialOf(const FoldedMatmulParams& p, int split, int tile, int firstRow) {
  const int tiles = (p.outputs + TILE_ROWS - 1) / TILE_ROWS, runs = (p.rows + 7) / 8;
  return static_cast<int4*>(p.partials) + ((split * tiles + tile) * runs + firstRow / 8) * 32 + laneId();
}

// Jobs that read the same weights are neighbours, so that they run at the same time.
template <int GROUPS, int TOKENS>
struct Job {
  int firstRow, split, firstTile, firstGroup, endGroup;

  MF_DEVICE Job(const FoldedMatmulParams& p, uint32_t index) {
    const uint32_t runs = (p.rows + TOKENS - 1) / TOKENS, pairs = p.inputs / (2 * GROUP);
    firstRow = pinned(index % runs * TOKENS);
    split = pinned(index / runs % p.splits);
    firstTile = pinned(index / runs / p.splits * 4 * GROUPS);
    firstGroup = pinned(2 * (split * pairs / p.splits));
    endGroup = pinned(2 * ((split + 1) * pairs / p.splits));
  }

  MF_DEVICE bool exists(const FoldedMatmulParams& p) const { return firstTile * TILE_ROWS < p.outputs; }
};

// RESIDENT blocks share an SM.
template <typename R, int GROUPS, int TOKENS, int RESIDENT = 1>
__global__ void __launch_bounds__(128 * GROUPS, RESIDENT)
    kernel(const __grid_constant__ FoldedMatmulParams p) {
  constexpr int SLAB_BYTES = TOKENS * SLAB_ROW_BYTES;
  // Whether there are too few registers for a whole group of weights, or to scale all the sums at once.
#if __CUDA_ARCH__ >= 900
  constexpr bool CROWDED = GROUPS * TOKENS > 512;
#else
  constexpr bool CROWDED = true;
#endif
  constexpr int STEPS = CROWDED ? 2 : 4;
  // Groups of weights on their way to registers. With few rows, one group's matmuls are shorter than a load.
  constexpr int DEPTH = TOKENS <= 128 && !CROWDED ? 2 : 1;
  using Work = Job<GROUPS, TOKENS>;
  extern __shared__ __align__(128) char memory[];
  startNext();
  // The ring's barriers follow its stages.
  char* stages = static_cast<char*>(__cvta_shared_to_generic(pinned(sharedAddress(memory) + 1023 & ~1023u)));
  auto& ring = *reinterpret_cast<Ring<FOLDED_MAX_STAGES>*>(stages + p.stages * SLAB_BYTES);
  const int warp = warpId();

  // The first warp fills the ring, and runs on into the block's next job.
  uint32_t fillIndex = blockIdx.x;
  Work filling(p, fillIndex);
  Cursor tail{0, 1};
  const auto fill = [&] {
    if (warp > 0 || !filling.exists(p)) return;
    ring.drained[tail.stage].wait(tail.parity);
    if (isFiller()) {
      const int bytes = min(TOKENS, int(p.rows) - filling.firstRow) * SLAB_ROW_BYTES;
      const char* from =
          static_cast<const char*>(p.x) + (filling.firstGroup * p.rows + filling.firstRow) * SLAB_ROW_BYTES;
      ring.filled[tail.stage].copy(stages + tail.stage * SLAB_BYTES, from, bytes);
      ring.filled[tail.stage].arriveExpecting(bytes);
    }
    __syncwarp();
    tail.advance(p.stages);
    if (++filling.firstGroup == filling.endGroup) filling = Work(p, fillIndex += gridDim.x);
  };
  const auto prefetchStart = [&](const Work& job) {
    if (job.exists(p)) TileRecords<R>(p, job.firstTile + warp).prefetchChunk(job.firstGroup / CHUNK_GROUPS);
  };

  prefetchStart(filling);
  ring.init(4 * GROUPS);
  Cursor head;
  for (uint32_t index = blockIdx.x;; index += gridDim.x) {
    const Work job(p, index);
    if (!job.exists(p)) return;
    const int tile = job.firstTile + warp;
    const TileRecords<R> records(p, tile);
    const auto prefetchAfter = [&](int group) {
      const int chunk = group / CHUNK_GROUPS + 1;
      if (chunk * CHUNK_GROUPS < job.endGroup) records.prefetchChunk(chunk);
    };
    GroupWeights ahead[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) ahead[i] = records.read(job.firstGroup + i);
    const float2 largest = largestOf(p, tile);
    prefetchAfter(job.firstGroup);
    const float2 perUnit{largest.x > 0.0f ? __fdividef(LEVELS, largest.x) : 0.0f,
                         largest.y > 0.0f ? __fdividef(LEVELS, largest.y) : 0.0f};
    if (index == blockIdx.x) {
      awaitInputs();
      // A stage is refilled two groups after it was read, by when the slowest warp has usually left it.
#pragma unroll 1
      for (int i = 2; i < p.stages; i++) fill();
    }

    int sums[TOKENS / 2] = {};
#pragma unroll 1
    for (int group = job.firstGroup; group < job.endGroup; group += DEPTH) {
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        const uint4 codes = R::codesOf(ahead[i].codes);
        const uint32_t tables[2] = {tableOf(__low2float(ahead[i].scales), perUnit.x),
                                    tableOf(__high2float(ahead[i].scales), perUnit.y)};
#pragma unroll
        for (int first = 0; first < GROUP / 32; first += STEPS) {
          uint32_t a[STEPS][4];
          expand(a, first, codes, tables);
          if (first == 0) ring.filled[head.stage].wait(head.parity);
          addSteps<TOKENS>(sums, a, first, sharedAddress(stages) + head.stage * SLAB_BYTES, [&] {
            if (first + STEPS < GROUP / 32) return;
            ahead[i] = records.read(min(group + i + DEPTH, job.endGroup - 1));
            if (i == 0 && group % CHUNK_GROUPS == 0) prefetchAfter(group);
            fill();
          });
        }
        ring.drained[head.stage].arriveWarp();
        head.advance(p.stages);
      }
    }

    prefetchStart(Work(p, index + gridDim.x));
    if (p.splits == 1) {
      constexpr int AT_ONCE = CROWDED ? 32 : TOKENS;
#pragma unroll
      for (int n = 0; n < TOKENS; n += AT_ONCE)
        scaleAndStore<AT_ONCE>(p, sums + n / 2, tile, job.firstRow + n);
    } else if (tile * TILE_ROWS < p.outputs) {
      int4* to = partialOf(p, job.split, tile, job.firstRow);
#pragma unroll
      for (int n = 0; n < TOKENS / 8; n++) {
        if (job.firstRow + 8 * n < p.rows)
          to[32 * n] = {sums[4 * n], sums[4 * n + 1], sums[4 * n + 2], sums[4 * n + 3]};
      }
    }
  }
}

// One warp per tile and eight rows.
__global__ void __launch_bounds__(256) finish(const __grid_constant__ FoldedMatmulParams p) {
  startNext();
  const int tile = 8 * blockIdx.x + warpId(), firstRow = 8 * blockIdx.y;
  awaitInputs();
  if (tile * TILE_ROWS >= p.outputs) return;
  int sums[4] = {};
#pragma unroll
  for (int split = 0; split < FOLDED_MAX_SPLITS; split++) {
    const int4 part = split < p.splits ? *partialOf(p, split, tile, firstRow) : int4{};
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  scaleAndStore<8>(p, sums, tile, firstRow);
}

MF_KERNEL("survey", survey<Record>);
MF_KERNEL("survey_trits", survey<TritRecord>);
MF_KERNEL("matmul_folded_finish", finish);
MF_KERNEL("matmul_folded_3x256", kernel<Record, 3, 256>);
MF_KERNEL("matmul_folded_2x256", kernel<Record, 2, 256>);
MF_KERNEL("matmul_folded_3x128", kernel<Record, 3, 128>);
MF_KERNEL("matmul_folded_5x64", kernel<Record, 5, 64>);
MF_KERNEL("matmul_folded_2x64", kernel<Record, 2, 64, 2>);
MF_KERNEL("matmul_folded_trits_3x128", kernel<TritRecord, 3, 128>);
MF_KERNEL("matmul_folded_trits_2x64", kernel<TritRecord, 2, 64, 2>);

}  // namespace matmul_folded
