// attention_hopper: prefill attention at head size 256 with warp-group matmuls, after FlashAttention-3
// (arXiv 2407.08608). attention.cu stores the queries, keys and values first.
//
// Work    A cluster of two blocks takes a KV head and HOPPER_PAIRS (row, query head) pairs of a segment. Key
//         tile j falls to the block of rank j % 2, and the two meet at the end. Such half jobs fill the last
//         wave better. In a block, two warp groups have 64 pairs each, and do one tile's softmax during the
//         matmul of the tile before with its values. A third fetches keys and values.
// Sums    Tiles are the cache's blocks, and a masked key adds exactly nothing, so a row does not depend on
//         how its prompt was cut.
// Bound   Tensor cores, and about equally shared memory, from which both operands of the scores come.

#include "../layout.cuh"
#include "../matmul/group_mma.cuh"
#include "../pipeline.cuh"
#include "kv_codes.cuh"

namespace attention_hopper {

#if __CUDA_ARCH__ >= 900

constexpr int HEAD = 256, STAGES = 2, RANKS = 2;
// A tile is 64 keys, values or queries, as slabs of 64 dimensions.
constexpr int SLAB_BYTES = KV_BLOCK * SLAB_ROW_BYTES, TILE_BYTES = HEAD / 64 * SLAB_BYTES;
// log2(e) / sqrt(HEAD): scores are kept as powers of two.
constexpr float SCORE_SCALE = 1.44269504f / 16.0f;
static_assert(KV_BLOCK == 64 && HOPPER_PAIRS == 128);

// Side 0 is the keys and side 1 the values.
struct Signals {
  Barrier filled[2][STAGES], drained[2][STAGES];
};

// What a block attends to.
struct Job {
  SegmentRecord segment;
  int group, firstPair, pairs, lastKey, tiles;

  // The last pairs, which see the most keys, start first. A block past all segments has none.
  MF_DEVICE explicit Job(const AttendParams& p) : group(p.heads / p.kvHeads), pairs(0) {
    firstPair = (gridDim.z - 1 - blockIdx.z) * HOPPER_PAIRS;
    for (int i = 0; i < p.segmentCount && pairs == 0; i++) {
      segment = p.segments[i];
      pairs = max(0, min(int(HOPPER_PAIRS), segment.rows * group - firstPair));
      if (pairs == 0) firstPair -= (segment.rows * group + HOPPER_PAIRS - 1) / HOPPER_PAIRS * HOPPER_PAIRS;
    }
    lastKey = segment.start + (firstPair + pairs - 1) / group;
    tiles = (lastKey / KV_BLOCK + RANKS - blockIdx.x) / RANKS;
  }

  MF_DEVICE int firstKeyOf(int turn) const { return (RANKS * turn + blockIdx.x) * KV_BLOCK; }
};

// Two warps keep one side's stages filled. Keys past the job's last arrive as zeros, whatever the cache
// holds.
template <int BITS>
MF_DEVICE void fetchTiles(const AttendParams& p, const Job& job, int side, char* stages, Signals& signals) {
  const int thread = threadIdx.x % 64;
  for (int turn = 0; turn < job.tiles; turn++) {
    const int firstKey = job.firstKeyOf(turn), count = job.lastKey + 1 - firstKey, stage = turn % STAGES;
    const size_t block = p.blockTable[job.segment.slot * p.blocksPerSlot + firstKey / KV_BLOCK];
    constexpr int ROW_BYTES = HEAD * BITS / 8;
    constexpr int STORED_BYTES = BITS == 16 ? TILE_BYTES : KV_BLOCK * (ROW_BYTES + 2 * HEAD / KV_GROUP);
    const char* from =
        reinterpret_cast<const char*>(p.pool) + ((2 * block + side) * p.kvHeads + blockIdx.y) * STORED_BYTES;
    char* to = stages + stage * TILE_BYTES;
    // A thread has the same piece of every eighth row, in every slab.
    const int piece = thread % 8, firstRow = thread / 8;
    if constexpr (BITS == 16) {
      signals.drained[side][stage].wait(turn / STAGES % 2 ^ 1);
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const int row = firstRow + 8 * (i / 4), slab = i % 4;
        copy16(to + slab * SLAB_BYTES + swizzledPiece(firstRow, piece) + i / 4 * 8 * SLAB_ROW_BYTES,
               from + 2 * HEAD * row + slab * SLAB_ROW_BYTES + 16 * piece, row < count);
      }
      awaitAllCopies();
    } else {
      static_assert(KV_GROUP == 64, "a slab has one scale");
      if (turn + 1 < job.tiles) {
        const size_t next = p.blockTable[job.segment.slot * p.blocksPerSlot + firstKey / KV_BLOCK + RANKS];
        const char* ahead = from + (next - block) * 2 * p.kvHeads * STORED_BYTES;
        if (thread == 0) prefetchRange(ahead, STORED_BYTES);
      }
#pragma unroll 1
      for (int half = firstRow; half < KV_BLOCK; half += 32) {
        coded::Piece<BITS> codes[4][4];
        uint2 scales[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const int row = half + 8 * i;
          scales[i] =
              row < count ? reinterpret_cast<const uint2*>(from + KV_BLOCK * ROW_BYTES)[row] : uint2{};
#pragma unroll
          for (int slab = 0; slab < 4; slab++)
            codes[i][slab] =
                reinterpret_cast<const coded::Piece<BITS>*>(from + row * ROW_BYTES)[8 * slab + piece];
        }
        signals.drained[side][stage].wait(turn / STAGES % 2 ^ 1);
#pragma unroll
        for (int i = 0; i < 16; i++) {
          const int slab = i % 4;
          const half2 pair = asHalves(slab < 2 ? scales[i / 4].x : scales[i / 4].y);
          const half2 scale = slab % 2 ? __high2half2(pair) : __low2half2(pair);
          *reinterpret_cast<uint4*>(to + slab * SLAB_BYTES + swizzledPiece(half, piece) +
                                    i / 4 * 8 * SLAB_ROW_BYTES) =
              coded::widenPiece(codes[i / 4][slab], scale);
        }
      }
    }
    fenceCopies();
    signals.filled[side][stage].arriveWarp();
  }
}

// A warp group's running softmax. Index h is 0 for the lane's pair g, and 1 for pair g + 8.
struct Softmax {
  float sums[HEAD / 2] = {}, scores[KV_BLOCK / 2];
  uint32_t shares[KV_BLOCK / 16][4];
  float best[2] = {-1e30f, -1e30f}, fade[2];
  float total[2] = {};  // This lane's share.

  MF_DEVICE void startScores(uint32_t queries, uint32_t keys) {
    beginGroupMmas();
    const uint64_t a = describeOperand(queries), b = describeOperand(keys);
    startSharedMma<false>(scores, a, b);
#pragma unroll
    for (int k = 1; k < HEAD / 16; k++) {
      const int offset = (k / 4 * SLAB_BYTES + k % 4 * 32) / 16;
      startSharedMma<true>(scores, a + offset, b + offset);
    }
    closeGroupMmas();
  }

  // Turns the scores into their exponentials. `seen` counts the keys of this tile that each pair may see.
  MF_DEVICE void exponentiate(int2 seen) {
    if (__any_sync(ALL_LANES, seen.x < KV_BLOCK)) {
#pragma unroll
      for (int i = 0; i < KV_BLOCK / 2; i++) {
        if (8 * (i / 4) + i % 2 + 2 * (laneId() % 4) >= (i % 4 < 2 ? seen.x : seen.y)) scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float top = fmaxf(scores[2 * h], scores[2 * h + 1]);
#pragma unroll
      for (int n = 1; n < KV_BLOCK / 8; n++)
        top = fmaxf(top, fmaxf(scores[4 * n + 2 * h], scores[4 * n + 2 * h + 1]));
      top = fmaxf(best[h], maxLanes<4>(top) * SCORE_SCALE);
      fade[h] = exp2f(best[h] - top);
      best[h] = top;
      total[h] *= fade[h];
#pragma unroll
      for (int n = 0; n < KV_BLOCK / 8; n++) {
        float* pair = scores + 4 * n + 2 * h;
        pair[0] = exp2f(fmaf(pair[0], SCORE_SCALE, -top)), pair[1] = exp2f(fmaf(pair[1], SCORE_SCALE, -top));
        total[h] += pair[0] + pair[1];
      }
    }
  }

  // Fades the sums to the new best score, and rounds the exponentials for the next matmul.
  MF_DEVICE void prepareValues() {
    if (__any_sync(ALL_LANES, fade[0] != 1.0f || fade[1] != 1.0f)) {
#pragma unroll
      for (int i = 0; i < HEAD / 2; i++) sums[i] *= fade[i % 4 / 2];
    }
#pragma unroll
    for (int i = 0; i < KV_BLOCK / 4; i++)
      shares[i / 4][i % 4] = packHalves(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
    for (int k = 0; k < KV_BLOCK / 16; k++) holdRegisters(shares[k]);
    holdRegisters(sums);
  }

  MF_DEVICE void startValues(uint32_t values) {
    beginGroupMmas();
#pragma unroll
    for (int k = 0; k < KV_BLOCK / 16; k++)
      startTransposedMma(sums, shares[k], describeOperand(values, SLAB_BYTES) + k * SLAB_ROW_BYTES);
    closeGroupMmas();
  }
};

MF_DEVICE void syncWarpGroup() {
  asm volatile("barrier.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

// The same place in the other block's shared memory.
MF_DEVICE float4 readPeer(const float4* own) {
  float4 v;
  asm volatile(
      "{.reg .u32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [a];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(sharedAddress(own)), "r"(blockIdx.x ^ 1)
      : "memory");
  return v;
}

// `own` is the warp group's tile of queries, and later carries its sums to the other block.
MF_DEVICE void attend(const AttendParams& p, const Job& job, char* own, uint32_t stages, Signals& signals) {
  __shared__ float4 statistics[256];
  const int t = laneId() % 4, inGroup = threadIdx.x % 128 / 32 * 16 + laneId() / 4;
  const auto pairOf = [&](int h) { return int(threadIdx.x / 128) * 64 + inGroup + 8 * h; };
  const auto clamped = [&](int h) { return job.firstPair + min(pairOf(h), job.pairs - 1); };
  const auto rowOf = [&](int h) { return size_t(job.segment.firstRow + clamped(h) / job.group); };
  const auto headOf = [&](int h) { return blockIdx.y * job.group + clamped(h) % job.group; };
#pragma unroll
  for (int h = 0; h < 2; h++) {
    // Lane t's words of a stored query are word t of each piece.
    const uint4* from =
        static_cast<const uint4*>(p.queries) + (rowOf(h) * p.heads + headOf(h)) * (HEAD / 8) + t;
    uint4 loaded[HEAD / 32];
#pragma unroll
    for (int i = 0; i < HEAD / 32; i++) loaded[i] = from[4 * i];
#pragma unroll
    for (int piece = 0; piece < HEAD / 8; piece++) {
      const uint32_t words[4] = {loaded[piece / 4].x, loaded[piece / 4].y, loaded[piece / 4].z,
                                 loaded[piece / 4].w};
      char* to = own + piece / 8 * SLAB_BYTES + swizzledPiece(inGroup + 8 * h, piece % 8);
      reinterpret_cast<uint32_t*>(to)[t] = words[piece % 4];
    }
  }
  fenceCopies();
  syncWarpGroup();

  const int2 visible{job.segment.start + clamped(0) / job.group + 1,
                     job.segment.start + clamped(1) / job.group + 1};
  const auto seenIn = [&](int turn) {
    return int2{visible.x - job.firstKeyOf(turn), visible.y - job.firstKeyOf(turn)};
  };
  const auto awaitTile = [&](int side, int turn) {
    signals.filled[side][turn % STAGES].wait(turn / STAGES % 2);
    return stages + (side * STAGES + turn % STAGES) * TILE_BYTES;
  };
  const auto release = [&](int side, int turn) {
    signals.drained[side][turn % STAGES].arriveIf(laneId() == 0);
  };
  Softmax softmax;
  if (job.tiles > 0) {
    softmax.startScores(sharedAddress(own), awaitTile(0, 0));
    awaitGroupMmas<0>(softmax.scores);
    release(0, 0);
    softmax.exponentiate(seenIn(0));
    softmax.prepareValues();
#pragma unroll 1
    for (uint32_t turn = 1; turn < job.tiles; turn++) {
      softmax.startScores(sharedAddress(own), awaitTile(0, turn));
      softmax.startValues(awaitTile(1, turn - 1));
      awaitGroupMmas<1>(softmax.scores);
      release(0, turn);
      softmax.exponentiate(seenIn(turn));
      // This wait passes at once. Its loop keeps the assembler from putting the exponentials after the next.
      holdRegisters(softmax.scores);
      awaitTile(1, turn - 1);
      awaitGroupMmas<0>(softmax.sums);
      release(1, turn - 1);
      softmax.prepareValues();
    }
    softmax.startValues(awaitTile(1, job.tiles - 1));
    awaitGroupMmas<0>(softmax.sums);
  }

  // Each block finishes the half of the dimensions that has its rank, and hands over the other.
  constexpr int RUNS = HEAD / 16;
  const auto runOf = [&](int n, bool upper) {
    const float *a = softmax.sums + 4 * n, *b = a + 4 * RUNS;
    return float4{upper ? b[0] : a[0], upper ? b[1] : a[1], upper ? b[2] : a[2], upper ? b[3] : a[3]};
  };
  float4* handed = reinterpret_cast<float4*>(own) + threadIdx.x % 128;
  const float4 mine{softmax.best[0], softmax.best[1], sumLanes<4>(softmax.total[0]),
                    sumLanes<4>(softmax.total[1])};
  syncWarpGroup();
  statistics[threadIdx.x] = mine;
  float4 sums[RUNS];
#pragma unroll
  for (int n = 0; n < RUNS; n++)
    handed[128 * n] = runOf(n, blockIdx.x == 0), sums[n] = runOf(n, blockIdx.x == 1);
  arriveInCluster();
  const int column = blockIdx.x * HEAD / 2 + 2 * t;
  float2 gates[2][RUNS];
#pragma unroll
  for (int i = 0; i < 2 * RUNS; i++) {
    const size_t part = rowOf(i / RUNS) * 2 * (p.heads + p.kvHeads) + 2 * headOf(i / RUNS) + 1;
    const float2* from = reinterpret_cast<const float2*>(p.qkv + part * HEAD + column);
    gates[i / RUNS][i % RUNS] = p.gated ? from[4 * (i % RUNS)] : float2{INFINITY, INFINITY};
  }
  awaitCluster();
  const float4 theirs = readPeer(statistics + threadIdx.x);
  const auto weightsOf = [](float best, float total, float otherBest, float otherTotal) {
    const float top = fmaxf(best, otherBest), weight = exp2f(best - top), other = exp2f(otherBest - top);
    const float factor = __fdividef(1.0f, weight * total + other * otherTotal);
    return float2{weight * factor, other * factor};
  };
  const float2 first = weightsOf(mine.x, mine.z, theirs.x, theirs.z),
               second = weightsOf(mine.y, mine.w, theirs.y, theirs.w);
#pragma unroll
  for (int n = 0; n < RUNS; n++) {
    sums[n] = sums[n] * float4{first.x, first.x, second.x, second.x} +
              readPeer(handed + 128 * n) * float4{first.y, first.y, second.y, second.y};
  }
  arriveInCluster();
#pragma unroll
  for (int h = 0; h < 2; h++) {
    if (pairOf(h) >= job.pairs) continue;
    float2* to = reinterpret_cast<float2*>(p.out + (rowOf(h) * p.heads + headOf(h)) * HEAD + column);
#pragma unroll
    for (int n = 0; n < RUNS; n++) {
      const float2 sum = h ? float2{sums[n].z, sums[n].w} : float2{sums[n].x, sums[n].y};
      to[4 * n] = {sum.x * sigmoid(gates[h][n].x), sum.y * sigmoid(gates[h][n].y)};
    }
  }
  // A block's shared memory must last until the other has read it.
  awaitCluster();
}

// Shared memory holds two tiles of queries, then the stages of keys and of values.
template <int BITS>
__global__ void __cluster_dims__(RANKS) __launch_bounds__(384, 1)
    kernel(const __grid_constant__ AttendParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Signals signals;
  startNext();
  const Job job(p);
  if (job.pairs == 0) return leaveIdle();
  char *queries = memory + (-sharedAddress(memory) & 1023), *stages = queries + 2 * TILE_BYTES;
  if (threadIdx.x < 2 * STAGES) {
    signals.filled[threadIdx.x / STAGES][threadIdx.x % STAGES].init(2);
    signals.drained[threadIdx.x / STAGES][threadIdx.x % STAGES].init(8);
  }
  __syncthreads();
  awaitInputs();
  const int warp = warpId();
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    fetchTiles<BITS>(p, job, warp / 2 % 2, stages + warp / 2 % 2 * STAGES * TILE_BYTES, signals);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    attend(p, job, queries + warp / 4 * TILE_BYTES, sharedAddress(stages), signals);
  }
}

#else

// Never launched: other GPUs run attention.cu's.
template <int BITS>
__global__ void kernel(const __grid_constant__ AttendParams) {
  __trap();
}

#endif

MF_KERNEL("attention_hopper", kernel<16>);
MF_KERNEL("attention_hopper_kv8", kernel<8>);
MF_KERNEL("attention_hopper_kv4", kernel<4>);

}  // namespace attention_hopper
