// product_decode: out = residual + W x, or silu(gate) * up, for up to 64 rows of integer activations.
//
// Work    One block per multiprocessor takes an even share of the tiles, a set of DECODE_TILES at a time. One
//         warp copies Records into a ring, starting before the input exists. Worker w of eight takes group w
//         of every chunk: weights are the A operand of an int8 mma, and up to eight columns its B. Three
//         more warps add up and store each set while the workers go on to the next.
// Sums    Each group's sum is an exact integer. A worker adds its groups in order, then the workers are added
//         in order, so a row's result does not depend on the number of rows or blocks.
// Bound   Memory bandwidth: 17/64 byte a weight, read once for every 32 columns.

#include "group_sums.cuh"
#include "pipeline.cuh"
#include "side_project.cuh"

namespace product_decode {

constexpr int WORKERS = CHUNK_GROUPS;
constexpr int FINISHERS = DECODE_WARPS - WORKERS - 1;
// Stages asked for before the input exists. The kernel that makes it, and its copy, queue behind them.
constexpr int EARLY_STAGES = 3;
// Of later products, for each block: 31 MB in all on an H100, which its L2 cache holds.
constexpr int PREFETCHED_RECORDS = 54;

struct Barriers {
  Ring<DECODE_MAX_STAGES> ring;
  Barrier summed, finished;  // The workers have written their partial sums, and the finishers have read them.
};

// A block's share of the product, and where it keeps things in shared memory.
struct Share {
  int firstTile, endTile, chunks;
  int passRows;
  ColumnChunk layout;
  char* records;    // [stage][DECODE_TILES]
  char* inputs;     // A ColumnChunk for each stage, or if the input is resident, for each chunk.
  float* partials;  // [worker][row][PARTIAL_STRIDE]

  MF_DEVICE int steps() const { return (endTile - firstTile + DECODE_TILES - 1) / DECODE_TILES * chunks; }
};

// Prefetches the first of what this block will read of a later product, up to `most` Records. Returns how
// many.
template <typename R>
MF_DEVICE int prefetchShare(const void* weights, uint32_t tiles, uint32_t blocks, int chunks, int most) {
  if (blockIdx.x >= blocks) return 0;
  const int first = blockIdx.x * tiles / blocks, end = (blockIdx.x + 1) * tiles / blocks;
  const int each = min(chunks, PREFETCHED_RECORDS / DECODE_TILES);
  int left = most;
  for (int tile = first; tile < end && left > 0; tile++) {
    const int records = min(each, left);
    prefetchRange(static_cast<const R*>(weights) + tile * chunks, records * sizeof(R));
    left -= records;
  }
  return most - left;
}

// Keeps memory busy until the next product starts. Sooner, it would hold up this one's own weights.
template <typename R>
MF_DEVICE void prefetchNext(const DecodeProductParams& p) {
  if (blockIdx.y + 1 < gridDim.y) return;
  const int done =
      prefetchShare<R>(p.nextWeights, p.nextTiles, p.nextBlocks, p.nextChunks, PREFETCHED_RECORDS);
  prefetchShare<R>(p.laterWeights, p.laterTiles, p.laterBlocks, p.laterChunks, PREFETCHED_RECORDS - done);
}

template <typename R>
MF_DEVICE void fill(const DecodeProductParams& p, const Share& share, Barriers& barriers) {
  auto& ring = barriers.ring;
  const R* weights = static_cast<const R*>(p.weights);
  const int inputBytes = share.layout.bytes(), steps = share.steps(),
            early = min(EARLY_STAGES, int(p.stages));
  const char* x = static_cast<const char*>(p.x) + size_t(blockIdx.y) * share.chunks * inputBytes;

  struct Place {
    int tile, chunk;
  };
  const auto next = [&](Place& at) {
    if (++at.chunk == share.chunks) at = {at.tile + DECODE_TILES, 0};
  };
  const auto tilesAt = [&](Place at) { return min(DECODE_TILES, share.endTile - at.tile); };
  const auto copyWeights = [&](Place at, int stage) {
    const R* from = weights + (at.tile * share.chunks + at.chunk);
#pragma unroll
    for (int i = 0; i < DECODE_TILES; i++) {
      if (i >= tilesAt(at)) break;
      ring.filled[stage].copy<true>(reinterpret_cast<R*>(share.records) + stage * DECODE_TILES + i,
                                    from + i * share.chunks, sizeof(R));
    }
  };

  Place at{share.firstTile, 0};
  for (int stage = 0; stage < min(steps, early); stage++, next(at)) copyWeights(at, stage);
  awaitInputs();

  at = {share.firstTile, 0};
  Cursor cursor;
  for (int step = 0; step < steps; step++, next(at), cursor.advance(p.stages)) {
    if (step >= p.stages) ring.drained[cursor.stage].wait(cursor.parity ^ 1);
    const bool withInput = !p.resident || step < share.chunks;
    if (withInput) {
      char* to = share.inputs + (p.resident ? at.chunk : cursor.stage) * inputBytes;
      ring.filled[cursor.stage].copy(to, x + at.chunk * inputBytes, inputBytes);
    }
    if (step >= early) copyWeights(at, cursor.stage);
    ring.filled[cursor.stage].seal(tilesAt(at) * sizeof(R) + (withInput ? inputBytes : 0));
  }
  prefetchNext<R>(p);
}

template <typename R, int OPERANDS, Form FORM>
MF_DEVICE void multiply(const DecodeProductParams& p, const Share& share, Barriers& barriers, int worker) {
  const int lane = laneId(), g = lane / 4, t = lane % 4, four = pinned(4 + p.paired / 2);
  const R* records = reinterpret_cast<const R*>(share.records);
  const ColumnChunk layout = share.layout;
  const char* myCodes = pinned(records->laneAt(worker, lane));
  const char* myScales = pinned(reinterpret_cast<const char*>(&records->scales[worker][g]));
  const char *myQuads[OPERANDS], *mySteps[OPERANDS];
#pragma unroll
  for (int n = 0; n < OPERANDS; n++) {
    myQuads[n] = pinned(share.inputs + layout.quadsAt(worker, 0, min(8 * n + g, layout.columns - 1), t));
    mySteps[n] = pinned(share.inputs + layout.scaleAt(worker, min(8 * n + 2 * t, layout.columns - 2)));
  }
  float* myPartials = pinned(share.partials + worker * share.passRows * PARTIAL_STRIDE + g);
  const int secondHalf = layout.quadsAt(0, 1, 0, 0), stages = pinned(p.stages),
            inputBytes = pinned(layout.bytes());
  const int inputsEnd = pinned((p.resident ? share.chunks : p.stages) * inputBytes);
  auto& ring = barriers.ring;

  Cursor cursor;
  int input = 0;
  Group<OPERANDS> group;
  const auto readStage = [&] {
    const int stage = cursor.stage * DECODE_TILES * sizeof(R);
#pragma unroll
    for (int i = 0; i < DECODE_TILES; i++) group.stored[i] = R::stored(myCodes + stage + i * sizeof(R));
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
      group.x[n].quads[0] = *reinterpret_cast<const uint4*>(myQuads[n] + input);
      group.x[n].quads[1] = *reinterpret_cast<const uint4*>(myQuads[n] + input + secondHalf);
      group.x[n].scales = *reinterpret_cast<const float2*>(mySteps[n] + input);
    }
#pragma unroll
    for (int i = 0; i < DECODE_TILES; i++)
      group.scales[i] = *reinterpret_cast<const half2*>(myScales + stage + i * sizeof(R));
  };
  // A stage goes back in the turn after its own, by when all that was read from it has been used. An arrival
  // can overtake loads from shared memory that are still queued, and so can the copy that it lets in.
  int held = -1;
  bool ready = false;

  for (int tile = share.firstTile, parity = 0; tile < share.endTile; tile += DECODE_TILES, parity ^= 1) {
    float sums[DECODE_TILES][OPERANDS][4] = {};
#pragma unroll 1
    for (int left = share.chunks; left > 0; left--) {
      __syncwarp();
      ring.drained[held].arriveIf(lane == 0 && held >= 0);
      if (!ready) ring.filled[cursor.stage].wait(cursor.parity);
      readStage();
      held = cursor.stage;
      cursor.advance(stages);
      input = input + inputBytes == inputsEnd ? 0 : input + inputBytes;
      ready = ring.filled[cursor.stage].passed(cursor.parity);
      GroupSums<R, OPERANDS, FORM>(group, four).addTo(sums);
    }

    if (tile != share.firstTile) barriers.finished.wait(parity ^ 1);
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
#pragma unroll
      for (int i = 0; i < 4; i += FORM == BYTES ? 1 : 2) {
        const int row = FORM == PAIRS ? 4 * n + t : 8 * n + 2 * t + i % 2;
#pragma unroll
        for (int j = 0; j < DECODE_TILES; j++) {
          if (row < share.passRows)
            myPartials[row * PARTIAL_STRIDE + j * TILE_ROWS + 8 * (i / 2)] = sums[j][n][i];
        }
      }
    }
    barriers.summed.arrive();
  }
}

// A thread stores four adjacent outputs of a set, in every eighth row.
template <int OPERANDS>
MF_DEVICE void finish(const DecodeProductParams& p, const Share& share, Barriers& barriers, int thread) {
  constexpr int PER_ROW = DECODE_TILES * TILE_ROWS / 4;
  static_assert(32 * FINISHERS == 8 * PER_ROW);
  const int firstRow = blockIdx.y * share.passRows, rows = min(share.passRows, int(p.rows) - firstRow);
  const int width = p.paired ? p.outputs / 2 : p.outputs, perTile = p.paired ? 8 : TILE_ROWS;
  const int row = thread / PER_ROW, output = 4 * (thread % PER_ROW);
  const float* partials =
      share.partials + row * PARTIAL_STRIDE + (p.paired ? output / 8 * TILE_ROWS + output % 8 : output);
  const auto total = [&](const float* from) {
    float4 sum = load4(from);
#pragma unroll
    for (int w = 1; w < WORKERS; w++) sum = sum + load4(from + w * share.passRows * PARTIAL_STRIDE);
    return sum;
  };
  awaitInputs();

  for (int tile = share.firstTile, parity = 0; tile < share.endTile; tile += DECODE_TILES, parity ^= 1) {
    const int live = min(min(tile + DECODE_TILES, share.endTile) * perTile, width) - tile * perTile - output;
    const int at = (firstRow + row) * width + tile * perTile + output;
    float residuals[OPERANDS][4];
#pragma unroll
    for (int i = 0; i < 4 * OPERANDS; i++) {
      const bool wanted = p.hasResidual && row + i / 4 * 8 < rows && i % 4 < live;
      residuals[i / 4][i % 4] = wanted ? p.residual[at + i / 4 * 8 * width + i % 4] : 0.0f;
    }
    barriers.summed.wait(parity);
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
      if (row + 8 * n >= rows || live <= 0) break;
      const float* from = partials + 8 * n * PARTIAL_STRIDE;
      const float4 sum = p.paired ? silu(total(from)) * total(from + 8) : total(from);
      const float sums[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (i < live) p.out[at + 8 * n * width + i] = sums[i] + residuals[n][i];
      }
    }
    barriers.finished.arrive();
  }
}

// With one operand, few enough registers that the delta net can wait on the same multiprocessor.
template <typename R, int OPERANDS, Form FORM>
__global__ void __maxnreg__(OPERANDS == 1 ? 80 : 168) kernel(const __grid_constant__ DecodeProductParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Barriers barriers;
  startNext();
  if (threadIdx.x == 0) {
    barriers.summed.init(32 * WORKERS);
    barriers.finished.init(32 * FINISHERS);
  }
  barriers.ring.init(WORKERS);
  const int blocks = gridDim.x - p.sideBlocks, warp = warpId();
  if (blockIdx.x >= blocks) {
    projectSide(p, blockIdx.x - blocks, memory, barriers.ring.filled[0]);
    if (warp == 0) prefetchNext<R>(p);
    return;
  }

  const uint32_t tiles = (p.outputs + TILE_ROWS - 1) / TILE_ROWS;
  Share share;
  share.firstTile = blockIdx.x * tiles / blocks;
  share.endTile = (blockIdx.x + 1) * tiles / blocks;
  share.chunks = p.inputs / HADAMARD_BLOCK;
  share.passRows = FORM == PAIRS ? p.columns / 2 : p.columns;
  share.layout = {int(p.columns)};
  share.records = memory;
  share.inputs = memory + p.stages * DECODE_TILES * sizeof(R);
  share.partials =
      reinterpret_cast<float*>(share.inputs + (p.resident ? share.chunks : p.stages) * share.layout.bytes());
  if (warp < WORKERS) {
    multiply<R, OPERANDS, FORM>(p, share, *pinned(&barriers), warp);
  } else if (warp < WORKERS + FINISHERS) {
    finish<OPERANDS>(p, share, barriers, threadIdx.x - 32 * WORKERS);
  } else {
    fill<R>(p, share, *pinned(&barriers));
  }
}

#define MF_DECODE(OPERANDS)                                                               \
  MF_KERNEL("product_decode_fast_" #OPERANDS, kernel<Record, OPERANDS, BYTES>);           \
  MF_KERNEL("product_decode_exact_" #OPERANDS, kernel<Record, OPERANDS, PAIRS>);          \
  MF_KERNEL("product_decode_trits_fast_" #OPERANDS, kernel<TritRecord, OPERANDS, BYTES>); \
  MF_KERNEL("product_decode_trits_exact_" #OPERANDS, kernel<TritRecord, OPERANDS, PAIRS>)
MF_DECODE(1);
MF_DECODE(2);
MF_DECODE(3);
MF_DECODE(4);
MF_KERNEL("product_decode_fast_single", kernel<Record, 1, SINGLE>);

}  // namespace product_decode
