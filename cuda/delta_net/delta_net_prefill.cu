// delta_net_prefill: the gated delta rule in chunks of 16 steps, on the tensor cores (Yang et al., 2024).
//
// Within a chunk, let D[i, j] be the product of the decays after step j up to step i, and g[i] that of all up
// to step i. With S the state before the chunk, and a row of Q, K and V for each step,
//
//   X = (I + diag(beta) strictlyLower(K K'))^-1        R = V - diag(g) K S'
//   out = diag(g) Q S' + (lower(Q K') X * D) diag(beta) R
//   S <- g[15] S + (X diag(D[15, :] beta) R)' K
//
// prepare Does all that needs no state, with a block for each chunk and key head: Q and K, and for each value
//         head the two matrices that multiply R.
// scan    A warp keeps 16 rows of a head's state in its accumulators. Four more warps take turns to
//         convolve a chunk's values and fetch the rest.
// Sums    Each factor is the sum of two F16 values, and three of the four products are kept. So values have
//         F16's range, as a matmul's inputs do. BF16 parts would miss F32's tolerance where keys repeat.
// Cuts    Chunks lie at fixed cache indices (src/graph/settling.ts). A step outside the pass has a beta of 0,
//         and no step's result depends on a later one, so no cut changes a bit.
// Bound   The scan's 156 tensor-core instructions for each warp and chunk.

#include "../mma.cuh"
#include "../pipeline.cuh"
#include "delta_net.cuh"

namespace delta_net_prefill {

using namespace delta_net;

constexpr int CHUNK = DELTA_CHUNK, TILES = DELTA_HEAD / 16, WARPS = 4, THREADS = 32 * WARPS;
constexpr int BLOCK_VALUES = 16 * WARPS;
static_assert(CHUNK == 16 && BLOCK_VALUES == DELTA_BLOCK_VALUES && THREADS == CHUNK * DELTA_BLOCK_HEADS);

// 1 / sqrt(DELTA_HEAD). It is applied last, since so short a query's low parts would underflow.
constexpr float QUERY_LENGTH = 0.08838834764831845f;

enum { HIGH, LOW };
enum { TO_STATE, TO_OUTPUT };

// One part of a chunk's queries or keys. Pieces are swizzled, so that eight rows lie in different banks.
struct Vectors {
  uint4 pieces[CHUNK][DELTA_HEAD / 8];

  MF_DEVICE const uint4* at(int row, int piece) const { return &pieces[row][(piece ^ row) & 7 | piece & 8]; }
  MF_DEVICE void put(int row, uint2 own) { ((uint2*)at(row, laneId() / 2))[laneId() % 2] = own; }
};

struct KeyHead {
  Vectors vectors[2][2];  // QUERY or KEY, HIGH or LOW.
};

// One part of what row j of R adds to step i, in piece CHUNK (i / 8) + j.
using Mix = uint4[2 * CHUNK];

struct ValueHead {
  Mix mixes[2][2];      // TO_STATE or TO_OUTPUT, HIGH or LOW.
  float decays[CHUNK];  // g.
};
static_assert(sizeof(KeyHead) == DELTA_KEY_BYTES && sizeof(ValueHead) == DELTA_VALUE_BYTES);

// The chunks of a pass are numbered with gaps, since a segment has at most two more than its rows would fill.
MF_DEVICE int firstChunkOf(const DeltaScanParams& p, int segment) {
  return p.segments[segment].firstRow / CHUNK + 2 * segment;
}

MF_DEVICE int segmentOfChunk(const DeltaScanParams& p, int number) {
  int next = 1;
  while (next < p.segmentCount && p.segments[next].rows > 0 && firstChunkOf(p, next) <= number) next++;
  return next - 1;
}

// A segment's chunks, and where `prepare` leaves them.
struct Chunks : Timeline {
  int firstNumber;

  MF_DEVICE Chunks(const DeltaScanParams& p, int index)
      : Timeline{p, p.segments[index]}, firstNumber(firstChunkOf(p, index)) {}

  // It is negative if decoding stopped within the first chunk.
  MF_DEVICE int firstStep(int chunk) const {
    return CHUNK * chunk - (segment.start - segment.replay) % CHUNK;
  }
  MF_DEVICE int count() const { return segment.rows == 0 ? 0 : (steps() - firstStep(0) + CHUNK - 1) / CHUNK; }

  MF_DEVICE KeyHead* keyHeads(int chunk) const {
    const size_t bytes = p.keyHeads * sizeof(KeyHead) + p.valueHeads * sizeof(ValueHead);
    return reinterpret_cast<KeyHead*>(static_cast<char*>(p.vectors) + (firstNumber + chunk) * bytes);
  }
  MF_DEVICE ValueHead* valueHeads(int chunk) const {
    return reinterpret_cast<ValueHead*>(keyHeads(chunk) + p.keyHeads);
  }
};

// The HIGH and LOW parts of two values.
MF_DEVICE uint2 split(float first, float second) {
  const uint32_t high = packHalves(first, second);
  const float2 kept = __half22float2(asHalves(high));
  return {high, packHalves(first - kept.x, second - kept.y)};
}

// A [16, 16] of sums. Entry e of lane 4 g + t is in row g + 8 (e / 2 % 2) and column 2 t + e % 2 + 8 (e / 4).
using Tile = float[8];
MF_DEVICE int columnOf(int entry) { return laneId() % 4 * 2 + entry % 2 + entry / 4 * 8; }

// The left factor of a product.
struct Left {
  uint32_t high[4], low[4];
};

MF_DEVICE Left leftOf(const Tile& tile) {
  Left left;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint2 parts = split(tile[2 * i], tile[2 * i + 1]);
    left.high[i] = parts.x, left.low[i] = parts.y;
  }
  return left;
}

// Adds the three products to three tiles, which may be the same.
MF_DEVICE void multiply(Tile& small, Tile& other, Tile& large, const Left& a, uint4 high, uint4 low) {
  mmaHalves(small, a.low, high.x, high.y), mmaHalves(small + 4, a.low, high.z, high.w);
  mmaHalves(other, a.high, low.x, low.y), mmaHalves(other + 4, a.high, low.z, low.w);
  mmaHalves(large, a.high, high.x, high.y), mmaHalves(large + 4, a.high, high.z, high.w);
}

template <bool TRANSPOSE = false>
MF_DEVICE uint4 loadPieces(const uint4* own) {
  return loadMatrices<TRANSPOSE>(sharedAddress(own));
}

// out = a b', for a [16, DELTA_HEAD]. Three chains of sums keep the tensor core busy.
MF_DEVICE void dotsWith(Tile& out, const Left (&a)[TILES], const Vectors (&b)[2]) {
  const int row = laneId() % 8 + laneId() / 16 * 8, piece = laneId() / 8 % 2;
  Tile sums[3] = {};
#pragma unroll
  for (int i = 0; i < TILES; i++) {
    multiply(sums[0], sums[1], sums[2], a[i], loadPieces(b[HIGH].at(row, 2 * i + piece)),
             loadPieces(b[LOW].at(row, 2 * i + piece)));
  }
#pragma unroll
  for (int e = 0; e < 8; e++) out[e] = (sums[0][e] + sums[1][e]) + sums[2][e];
}

// out += a b. A lane gives the parts of b from row lane % 16 and column 8 (lane / 16).
MF_DEVICE void addProduct(Tile& out, const Left& a, const uint4* high, const uint4* low) {
  multiply(out, out, out, a, loadPieces<true>(high), loadPieces<true>(low));
}

using Dots = float[CHUNK][CHUNK + 4];

// The dot products of a chunk's queries or keys with its keys, by one warp.
MF_DEVICE void findDots(Dots& dots, const KeyHead& head, int part) {
  const int lane = laneId();
  Left rows[TILES];
#pragma unroll
  for (int i = 0; i < TILES; i++) {
    const uint4 high = loadPieces(head.vectors[part][HIGH].at(lane % 16, 2 * i + lane / 16));
    const uint4 low = loadPieces(head.vectors[part][LOW].at(lane % 16, 2 * i + lane / 16));
    rows[i] = {{high.x, high.y, high.z, high.w}, {low.x, low.y, low.z, low.w}};
  }
  Tile tile;
  dotsWith(tile, rows, head.vectors[KEY]);
#pragma unroll
  for (int e = 0; e < 8; e++) dots[lane / 4 + e / 2 % 2 * 8][columnOf(e)] = tile[e];
}

MF_DEVICE void storeSplit(Mix (&to)[2], int j, const float (&values)[CHUNK], float scale) {
#pragma unroll
  for (int first = 0; first < CHUNK; first += 8) {
    uint2 parts[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      parts[i] = split(values[first + 2 * i] * scale, values[first + 2 * i + 1] * scale);
    to[HIGH][2 * first + j] = {parts[0].x, parts[1].x, parts[2].x, parts[3].x};
    to[LOW][2 * first + j] = {parts[0].y, parts[1].y, parts[2].y, parts[3].y};
  }
}

// Column j of X by forward substitution, and all that follows from it. Decays are multiplied, since
// differences of their logarithms would cancel.
MF_DEVICE void solve(ValueHead& head, const Dots (&dots)[2], const float2 (&gates)[CHUNK], int j) {
  float x[CHUNK], outputs[CHUNK], decayAfter = 1.0f, decayUpTo = 1.0f;
#pragma unroll
  for (int i = 0; i < CHUNK; i++) {
    const auto [decay, beta] = gates[i];
    float recalled = 0.0f, seen = 0.0f;
#pragma unroll
    for (int m = 0; m < i; m++) recalled = fmaf(dots[KEY][i][m], x[m], recalled);
    x[i] = i == j ? 1.0f : -beta * recalled;
#pragma unroll
    for (int m = 0; m <= i; m++) seen = fmaf(dots[QUERY][i][m], x[m], seen);
    decayAfter *= i > j ? decay : 1.0f;
    decayUpTo *= i > j ? 1.0f : decay;
    outputs[i] = seen * decayAfter;
  }
  storeSplit(head.mixes[TO_STATE], j, x, gates[j].y * decayAfter);
  storeSplit(head.mixes[TO_OUTPUT], j, outputs, gates[j].y);
  head.decays[j] = decayUpTo;
}

// A warp convolves half of the queries or keys. Then a thread takes one step of one value head. Key heads
// that have more than DELTA_BLOCK_HEADS of those have several blocks.
__global__ void __launch_bounds__(THREADS, 4) prepare(const __grid_constant__ DeltaScanParams p) {
  __shared__ __align__(128) KeyHead own;
  __shared__ __align__(16) Dots dots[2];
  __shared__ __align__(16) float2 gates[DELTA_BLOCK_HEADS][CHUNK];
  startNext();
  const Chunks chunks(p, segmentOfChunk(p, blockIdx.y));
  const int chunk = blockIdx.y - chunks.firstNumber;
  if (chunk >= chunks.count()) return leaveIdle();
  const int keyHead = blockIdx.x % p.keyHeads, sharers = p.valueHeads / p.keyHeads;
  const int sharer = blockIdx.x / p.keyHeads * DELTA_BLOCK_HEADS + threadIdx.x / CHUNK;
  const int head = keyHead * sharers + min(sharer, sharers - 1), j = threadIdx.x % CHUNK;
  const int part = warpId() % 2, half = warpId() / 2 * (CHUNK / 2), first = chunks.firstStep(chunk);
  const int channel = (part * p.keyHeads + keyHead) * DELTA_HEAD + 4 * laneId();
  const float decayRate = p.decayRate[head], decayBias = p.decayBias[head];
  float4 taps[4], rows[CHUNK / 2];
  loadTaps(taps, p, channel);
  awaitInputs();

  const int step = min(max(first + j, 0), chunks.steps() - 1);
  const float a = chunks.gate(head).at<float>(HISTORY + step);
  const float b = chunks.gate(head).at<float>(HISTORY + step, p.valueHeads);
  convolve(rows, chunks.channel(channel), taps, first + half, chunks.steps() - first - half);
  normalise(rows, KEY, p.lengthEpsilon);
  KeyHead* const copies[] = {&own, chunks.keyHeads(chunk) + keyHead};
#pragma unroll
  for (int i = 0; i < CHUNK / 2; i++) {
    const uint2 front = split(rows[i].x, rows[i].y), back = split(rows[i].z, rows[i].w);
#pragma unroll
    for (KeyHead* copy : copies) {
      copy->vectors[part][HIGH].put(half + i, {front.x, back.x});
      copy->vectors[part][LOW].put(half + i, {front.y, back.y});
    }
  }
  gates[threadIdx.x / CHUNK][j] =
      step == first + j ? gatesOf(a + decayBias, b, decayRate) : float2{1.0f, 0.0f};
  __syncthreads();
  if (half > 0) findDots(dots[part], own, part);
  __syncthreads();
  if (sharer < sharers) solve(chunks.valueHeads(chunk)[head], dots, gates[threadIdx.x / CHUNK], j);
}

struct alignas(128) Stage {
  KeyHead keyHead;
  ValueHead valueHead;
  float values[CHUNK][BLOCK_VALUES + 4];
};
static_assert(WARPS * sizeof(Stage) == DELTA_SCAN_BYTES);

// A warp fills its own stage with every fourth chunk. A lane convolves four values of eight steps.
MF_DEVICE void serve(const Chunks& chunks, Stage* stages, Ring<WARPS>& ring) {
  const DeltaScanParams& p = chunks.p;
  const int own = warpId() - WARPS, column = laneId() % 16 * 4, half = laneId() / 16 * (CHUNK / 2);
  const int head = blockIdx.x * BLOCK_VALUES / DELTA_HEAD, keyHead = head / (p.valueHeads / p.keyHeads);
  const int channel = 2 * p.keyHeads * DELTA_HEAD + blockIdx.x * BLOCK_VALUES + column;
  Stage& stage = stages[own];
  FillBarrier& filled = ring.filled[own];
  float4 taps[4], rows[CHUNK / 2];
  loadTaps(taps, p, channel);
  awaitInputs();
  for (int chunk = own; chunk < chunks.count(); chunk += WARPS) {
    const int first = chunks.firstStep(chunk) + half;
    convolve(rows, chunks.channel(channel), taps, first, chunks.steps() - first);
    ring.drained[own].wait(chunk / WARPS % 2 ^ 1);
    if (isFiller()) {
      filled.copy(&stage.keyHead, chunks.keyHeads(chunk) + keyHead, sizeof(KeyHead));
      filled.copy(&stage.valueHead, chunks.valueHeads(chunk) + head, sizeof(ValueHead));
      filled.arriveExpecting(sizeof(KeyHead) + sizeof(ValueHead));
    }
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i++) store4(&stage.values[half + i][column], rows[i]);
    filled.arrive();
  }
  writeJournal<9>(chunks, blockIdx.x * THREADS + threadIdx.x - THREADS, gridDim.x * THREADS);
}

// A warp's rows of the state. Tiles are transposed, with a column for each step, and their rows g and g + 8
// are values 2 g and 2 g + 1.
struct State {
  Tile s[TILES];

  MF_DEVICE static int firstValue() { return threadIdx.x / 4 * 2; }

  // Calls `visit` with each pair of entries and its place in the stored matrix.
  template <typename Visit>
  MF_DEVICE void eachPair(float* stored, Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * TILES; i += 2) {
      float* place = stored + i / 2 % 2 * DELTA_HEAD + i / 8 * 16 + columnOf(i % 8);
      visit(s[i / 8][i % 8], s[i / 8][i % 8 + 1], *reinterpret_cast<float2*>(place));
    }
  }

  MF_DEVICE void advance(const Stage& stage, Tile& out) {
    const auto& [vectors] = stage.keyHead;
    const auto& [mixes, decays] = stage.valueHead;
    const int lane = laneId();
    Left state[TILES];
#pragma unroll
    for (int i = 0; i < TILES; i++) state[i] = leftOf(s[i]);
    Tile missing, corrections = {};
    dotsWith(missing, state, vectors[KEY]);
#pragma unroll
    for (int e = 0; e < 8; e++)
      missing[e] =
          fmaf(-decays[columnOf(e)], missing[e], stage.values[columnOf(e)][firstValue() + e / 2 % 2]);
    const Left r = leftOf(missing);
    addProduct(corrections, r, mixes[TO_STATE][HIGH] + lane, mixes[TO_STATE][LOW] + lane);
    dotsWith(out, state, vectors[QUERY]);
#pragma unroll
    for (int e = 0; e < 8; e++) out[e] *= decays[columnOf(e)];
    addProduct(out, r, mixes[TO_OUTPUT][HIGH] + lane, mixes[TO_OUTPUT][LOW] + lane);
    const Left u = leftOf(corrections);
#pragma unroll
    for (int i = 0; i < TILES; i++) {
      // Tensor cores round sums towards zero, which would wear down a state that lasts.
      Tile added = {};
      addProduct(added, u, vectors[KEY][HIGH].at(lane % 16, 2 * i + lane / 16),
                 vectors[KEY][LOW].at(lane % 16, 2 * i + lane / 16));
#pragma unroll
      for (int e = 0; e < 8; e++) s[i][e] = fmaf(s[i][e], decays[CHUNK - 1], added[e]);
    }
  }
};

// The grid is [values / BLOCK_VALUES, segments].
__global__ void __launch_bounds__(2 * THREADS, 1) scan(const __grid_constant__ DeltaScanParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Ring<WARPS> ring;
  startNext();
  const Chunks chunks(p, blockIdx.y);
  const SegmentRecord& segment = chunks.segment;
  if (segment.rows == 0) return leaveIdle();
  Stage* stages = reinterpret_cast<Stage*>(memory);
  // Every thread arrives for itself, since racecheck cannot follow one lane's arrival for its warp.
  if (threadIdx.x < WARPS) {
    ring.filled[threadIdx.x].init(FillBarrier::FILLERS + 32);
    ring.drained[threadIdx.x].init(THREADS);
    fenceCopies();
  }
  __syncthreads();
  if (warpId() >= WARPS) return serve(chunks, stages, ring);

  const int width = p.valueHeads * DELTA_HEAD, value = blockIdx.x * BLOCK_VALUES + State::firstValue();
  float* stored = p.matrices + (size_t(segment.slot) * width + value) * DELTA_HEAD;
  State state = {};
  if (segment.start != segment.replay)
    state.eachPair(stored, [](float& x, float& y, float2 held) { x = held.x, y = held.y; });
  awaitInputs();
  int firstRow = chunks.firstStep(0) - segment.replay;
  float* outputs = pinnedGlobal(p.out + ptrdiff_t(segment.firstRow + firstRow + columnOf(0)) * width + value);
  for (unsigned chunk = 0; firstRow < segment.rows; chunk++, firstRow += CHUNK, outputs += CHUNK * width) {
    Tile out;
    ring.filled[chunk % WARPS].wait(chunk / WARPS % 2);
    // By now the last stage's values have been used, so it needs no fence.
    ring.drained[(chunk - 1) % WARPS].arriveIf(chunk > 0);
    state.advance(stages[chunk % WARPS], out);
#pragma unroll
    for (int e : {0, 1, 4, 5}) {
      float2& to = *reinterpret_cast<float2*>(outputs + (columnOf(e) - columnOf(0)) * width);
      if (unsigned(firstRow + columnOf(e)) < segment.rows)
        to = {out[e] * QUERY_LENGTH, out[e + 2] * QUERY_LENGTH};
    }
    if (firstRow + CHUNK == segment.commit)
      state.eachPair(stored, [](float x, float y, float2& held) { held = {x, y}; });
  }
}

MF_KERNEL("delta_net_prepare", prepare);
MF_KERNEL("delta_net_scan", scan);

}  // namespace delta_net_prefill
