// matmul_decode: out = residual + W x, or silu(gate) * up, for up to 64 rows of integer activations.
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

namespace matmul_decode {

constexpr int WORKERS = CHUNK_GROUPS;
constexpr int FINISHERS = DECODE_WARPS - WORKERS - 1;

struct Barriers {
  Ring<DECODE_MAX_STAGES> ring;
  Barrier summed, finished;  // The workers have written their partial sums, and the finishers have read them.
};

// A block's share of the matmul, and where it keeps things in shared memory.
struct Share {
  int firstTile, endTile, chunks;
  int passRows;
  ColumnChunk layout;
  char* records;    // [stage][DECODE_TILES]
  char* inputs;     // A ColumnChunk for each stage, or if the input is resident, for each chunk.
  float* partials;  // [worker][row][PARTIAL_STRIDE]

  MF_DEVICE int steps() const { return (endTile - firstTile + DECODE_TILES - 1) / DECODE_TILES * chunks; }
};

// The first of what this block will read of the next matmul. Prefetched, it keeps memory busy until then.
template <typename R>
struct Lookahead {
  const R* first;
  int tiles, chunks;

  MF_DEVICE explicit Lookahead(const DecodeMatmulParams& p) : chunks(p.nextChunks) {
    const uint32_t tile = blockIdx.x * p.nextTiles / p.nextBlocks;
    const uint32_t end = min(p.nextTiles, (blockIdx.x + 1) * p.nextTiles / p.nextBlocks);
    first = static_cast<const R*>(p.nextWeights) + tile * chunks;
    tiles = blockIdx.y + 1 < gridDim.y ? 0 : end - tile;
  }

  // A tile's Records lie end to end, and so do a block's tiles. Long ones are all read from their starts at
  // once.
  MF_DEVICE void prefetch(int most) const {
    const int each = most / DECODE_TILES;
    if (tiles <= 0) return;
    if (chunks <= each) return prefetchRange(first, min(tiles * chunks, most) * sizeof(R));
    for (int i = 0; i < min(tiles, DECODE_TILES); i++) prefetchRange(first + i * chunks, each * sizeof(R));
  }
};

// Every instruction after the wait holds up the workers, so all that can be is done before it.
template <typename R>
MF_DEVICE void fill(const DecodeMatmulParams& p, const Share& share, Ring<DECODE_MAX_STAGES>& ring) {
  const int chunks = share.chunks, stages = p.stages, steps = share.steps(),
            inputBytes = share.layout.bytes();
  const char* x = static_cast<const char*>(p.x) + size_t(blockIdx.y) * chunks * inputBytes;
  const Lookahead<R> lookahead(p);
  const R* from = static_cast<const R*>(p.weights) + share.firstTile * chunks;
  int tiles = share.endTile - share.firstTile, chunk = 0;
  // Asks for the next stage of weights, and returns its bytes.
  const auto copyWeights = [&](int stage) {
    R* to = reinterpret_cast<R*>(share.records) + stage * DECODE_TILES;
    const int bytes = min(tiles, DECODE_TILES) * sizeof(R);
#pragma unroll
    for (int i = 0; i < DECODE_TILES; i++) {
      if (i == 0 || i < tiles) ring.filled[stage].copy<true>(to + i, from + i * chunks, sizeof(R));
    }
    from++;
    if (++chunk == chunks) chunk = 0, tiles -= DECODE_TILES, from += (DECODE_TILES - 1) * chunks;
    return bytes;
  };

  // Each stage has its chunk of the input, but all that is left of a resident one comes with one stage, since
  // copies are slow to start.
  const int early = min(int(p.earlyStages), steps),
            withInput = min(p.inputParts ? p.inputParts : early, early);
  const int bytes = min(tiles, DECODE_TILES) * sizeof(R);
#pragma unroll 1
  for (int stage = 0; stage < early; stage++) {
    const int asked = copyWeights(stage);
    if (stage >= withInput) ring.filled[stage].seal(asked);
  }
  awaitInputs();
#pragma unroll 1
  for (int stage = 0; stage < withInput; stage++) {
    const int copied = (p.inputParts && stage + 1 == withInput ? chunks - stage : 1) * inputBytes;
    ring.filled[stage].copy(share.inputs + stage * inputBytes, x + stage * inputBytes, copied);
    ring.filled[stage].seal(bytes + copied);
  }

  Cursor cursor{early == stages ? 0 : early, early == stages};
#pragma unroll 1
  for (int step = early; step < steps; step++, cursor.advance(stages)) {
    FillBarrier& filled = ring.filled[cursor.stage];
    if (step >= stages) ring.drained[cursor.stage].wait(cursor.parity ^ 1);
    if (!p.inputParts)
      filled.copy(share.inputs + cursor.stage * inputBytes, x + chunk * inputBytes, inputBytes);
    filled.seal(copyWeights(cursor.stage) + (p.inputParts ? 0 : inputBytes));
  }
  lookahead.prefetch(p.prefetchedRecords);
}

template <typename R, int OPERANDS, Form FORM>
MF_DEVICE void multiply(const DecodeMatmulParams& p, const Share& share, Barriers& barriers, int worker) {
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
  const int inputsEnd = pinned((p.inputParts ? share.chunks : p.stages) * inputBytes);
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
MF_DEVICE void finish(const DecodeMatmulParams& p, const Share& share, Barriers& barriers, int thread) {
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
__global__ void __maxnreg__(OPERANDS == 1 ? 80 : 168) kernel(const __grid_constant__ DecodeMatmulParams p) {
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
    if (warp == 0 && isFiller()) Lookahead<R>(p).prefetch(p.prefetchedRecords);
    return;
  }

  const uint32_t tiles = (p.outputs + TILE_ROWS - 1) / TILE_ROWS;
  Share share;
  share.firstTile = blockIdx.x * tiles / blocks;
  share.endTile = (blockIdx.x + 1) * tiles / blocks;
  share.chunks = p.inputs / K_TILE;
  share.passRows = FORM == PAIRS ? p.columns / 2 : p.columns;
  share.layout = {int(p.columns)};
  share.records = memory;
  share.inputs = memory + p.stages * DECODE_TILES * sizeof(R);
  share.partials = reinterpret_cast<float*>(share.inputs +
                                            (p.inputParts ? share.chunks : p.stages) * share.layout.bytes());
  if (warp < WORKERS) {
    multiply<R, OPERANDS, FORM>(p, share, *pinned(&barriers), warp);
  } else if (warp < WORKERS + FINISHERS) {
    finish<OPERANDS>(p, share, barriers, threadIdx.x - 32 * WORKERS);
  } else if (isFiller()) {
    fill<R>(p, share, barriers.ring);
  }
}

#define MF_DECODE(OPERANDS)                                                              \
  MF_KERNEL("matmul_decode_fast_" #OPERANDS, kernel<Record, OPERANDS, BYTES>);           \
  MF_KERNEL("matmul_decode_exact_" #OPERANDS, kernel<Record, OPERANDS, PAIRS>);          \
  MF_KERNEL("matmul_decode_trits_fast_" #OPERANDS, kernel<TritRecord, OPERANDS, BYTES>); \
  MF_KERNEL("matmul_decode_trits_exact_" #OPERANDS, kernel<TritRecord, OPERANDS, PAIRS>)
MF_DECODE(1);
MF_DECODE(2);
MF_DECODE(3);
MF_DECODE(4);
MF_KERNEL("matmul_decode_fast_single", kernel<Record, 1, SINGLE>);

}  // namespace matmul_decode
