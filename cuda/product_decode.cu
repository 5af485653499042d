// product_decode: out = residual + W x, or silu(gate) * up, for up to 64 rows of integer activations.
//
// Work    One block per multiprocessor takes an even share of the tiles, a set of DECODE_TILES at a time. One
//         warp copies Records into a ring, starting before the input exists. Worker w of eight takes group w
//         of every chunk: weights are the A operand of an int8 mma, and up to eight columns its B. Three
//         more warps add up and store each set while the workers go on to the next.
// Sums    Each group's sum is an exact integer. A worker adds its groups in order, then the workers are added
//         in order, so a row's result does not depend on the number of rows or blocks.
// Bound   Memory bandwidth: 17/64 byte a weight, read once for every 32 columns.

#include "layout.cuh"
#include "mma.cuh"
#include "pipeline.cuh"
#include "side_project.cuh"

namespace product_decode {

constexpr int WORKERS = CHUNK_GROUPS;
constexpr int FINISHERS = DECODE_WARPS - WORKERS - 1;
// Stages asked for before the input exists. The kernel that makes it, and its copy, queue behind them.
constexpr int EARLY_STAGES = 3;
// Of the next product, for each block: 22 MB in all on an H100, which its L2 cache holds.
constexpr uint32_t PREFETCHED_RECORDS = 39;

// How columns stand for rows: one row in the first column, a row in each, or a row in each pair.
enum Form { SINGLE, BYTES, PAIRS };

struct Barriers {
  Ring<DECODE_MAX_STAGES> ring;
  Barrier summed, finished;  // The workers have written their partial sums, and the finishers have read them.
};

// A block's share of the product, and where it keeps things in shared memory.
struct Share {
  int firstTile, endTile, chunks;
  int passRows;
  ColumnChunk layout;
  Record* records;  // [stage][DECODE_TILES]
  char* inputs;     // A ColumnChunk for each stage, or if the input is resident, for each chunk.
  float* partials;  // [worker][row][PARTIAL_STRIDE]

  MF_DEVICE int steps() const { return (endTile - firstTile + DECODE_TILES - 1) / DECODE_TILES * chunks; }
};

// Keeps memory busy until the next product starts, with the first of what the same block will read there.
MF_DEVICE void prefetchNext(const DecodeProductParams& p) {
  if (blockIdx.x >= p.nextBlocks || blockIdx.y + 1 < gridDim.y) return;
  const uint32_t first = blockIdx.x * p.nextTiles / p.nextBlocks,
                 end = (blockIdx.x + 1) * p.nextTiles / p.nextBlocks;
  const uint32_t chunks = min(p.nextChunks, PREFETCHED_RECORDS / DECODE_TILES);
  for (uint32_t tile = first, left = PREFETCHED_RECORDS; tile < end && left > 0; tile++) {
    const uint32_t records = min(chunks, left);
    prefetchRange(static_cast<const Record*>(p.nextWeights) + tile * p.nextChunks, records * sizeof(Record));
    left -= records;
  }
}

MF_DEVICE void fill(const DecodeProductParams& p, const Share& share, Barriers& barriers) {
  auto& ring = barriers.ring;
  const Record* weights = static_cast<const Record*>(p.weights);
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
    const Record* from = weights + (at.tile * share.chunks + at.chunk);
#pragma unroll
    for (int i = 0; i < DECODE_TILES; i++) {
      if (i >= tilesAt(at)) break;
      ring.filled[stage].copy<true>(share.records + stage * DECODE_TILES + i, from + i * share.chunks,
                                    sizeof(Record));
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
    ring.filled[cursor.stage].seal(tilesAt(at) * sizeof(Record) + (withInput ? inputBytes : 0));
  }
  prefetchNext(p);
}

// A lane's part of eight columns of one group. Quads s and s + 4 lie side by side, as one mma takes them.
struct Operand {
  uint4 quads[2];
  int4 terms;  // Two ColumnTerms.

  MF_DEVICE uint2 field(int i) const {
    const uint4& half = quads[i / 2];
    return i % 2 ? uint2{half.z, half.w} : uint2{half.x, half.y};
  }
  MF_DEVICE float scale(int column) const { return __int_as_float(column % 2 ? terms.z : terms.x); }
  MF_DEVICE int offset(int column) const { return column % 2 ? terms.w : terms.y; }
};

// All that a worker reads from one stage.
template <int OPERANDS>
struct Group {
  uint4 codes[DECODE_TILES];
  half2 scales[DECODE_TILES];
  Operand x[OPERANDS];
};

// sums[..][0..1] are row g of a tile, and [2..3] row g + 8. Only BYTES uses the odd ones.
// `four` is not a constant to the compiler, which would shift instead, in the unit that the masks keep busy.
template <int OPERANDS, Form FORM>
MF_DEVICE void addGroup(float (&sums)[DECODE_TILES][OPERANDS][4], const Group<OPERANDS>& group, int four) {
  // A code masked where it lies counts 4^field. With one operand it is cheaper to scale the sums up to
  // CODE_UNIT between fields; with more, to move the codes to the top of their bytes.
  constexpr bool IN_PLACE = OPERANDS == 1;
  int d[DECODE_TILES][OPERANDS][4] = {};
  uint4 codes[DECODE_TILES];
#pragma unroll
  for (int turn = 0; turn < 4; turn++) {
    const int field = IN_PLACE ? turn : 3 - turn;
    const uint32_t mask = 0x03030303u << 2 * (IN_PLACE ? field : 3);
#pragma unroll
    for (int tile = 0; tile < DECODE_TILES; tile++) {
      uint4& w = codes[tile];
      w = IN_PLACE || turn == 0 ? group.codes[tile] : uint4{w.x * four, w.y * four, w.z * four, w.w * four};
      const uint32_t a[4] = {w.x & mask, w.z & mask, w.y & mask, w.w & mask};
#pragma unroll
      for (int n = 0; n < OPERANDS; n++) {
#pragma unroll
        for (int i = 0; i < 4; i += FORM == SINGLE ? 2 : 1) {
          int& sum = d[tile][n][i];
          if (IN_PLACE && turn > 0) sum = sum * four + (turn == 3 ? group.x[n].offset(i) : 0);
          if (!IN_PLACE && turn == 0) sum = group.x[n].offset(i);
        }
        const uint2 b = group.x[n].field(field);
        mmaBytes(d[tile][n], a, b.x, b.y);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < DECODE_TILES; tile++) {
    const float scale[2] = {__low2float(group.scales[tile]), __high2float(group.scales[tile])};
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
#pragma unroll
      for (int i = 0; i < 4; i += FORM == BYTES ? 1 : 2) {
        const int* column = d[tile][n] + i;
        const float sum = FORM == PAIRS ? 256 * column[0] + column[1] : column[0];
        sums[tile][n][i] = fmaf(sum, scale[i / 2] * group.x[n].scale(i), sums[tile][n][i]);
      }
    }
  }
}

template <int OPERANDS, Form FORM>
MF_DEVICE void multiply(const DecodeProductParams& p, const Share& share, Barriers& barriers, int worker) {
  const int lane = laneId(), g = lane / 4, t = lane % 4, four = 4 + p.paired / 2;
  const ColumnChunk layout = share.layout;
  const char* myCodes = pinned(reinterpret_cast<char*>(&share.records->codes[worker][lane]));
  const char* myScales = pinned(reinterpret_cast<char*>(&share.records->scales[worker][g]));
  const char *myQuads[OPERANDS], *myTerms[OPERANDS];
#pragma unroll
  for (int n = 0; n < OPERANDS; n++) {
    myQuads[n] = pinned(share.inputs + layout.quadsAt(worker, 0, min(8 * n + g, layout.columns - 1), t));
    myTerms[n] = pinned(share.inputs + layout.termsAt(worker, min(8 * n + 2 * t, layout.columns - 2)));
  }
  float* myPartials = pinned(share.partials + worker * share.passRows * PARTIAL_STRIDE + g);
  const int secondHalf = layout.quadsAt(0, 1, 0, 0), inputSlots = p.resident ? share.chunks : p.stages;

  Cursor cursor, inputCursor;
  const auto read = [&](Group<OPERANDS>& group) {
    barriers.ring.filled[cursor.stage].wait(cursor.parity);
    const int input = inputCursor.stage * layout.bytes(),
              records = cursor.stage * DECODE_TILES * sizeof(Record);
#pragma unroll
    for (int i = 0; i < DECODE_TILES; i++) {
      group.codes[i] = *reinterpret_cast<const uint4*>(myCodes + records + i * sizeof(Record));
      group.scales[i] = *reinterpret_cast<const half2*>(myScales + records + i * sizeof(Record));
    }
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
      group.x[n].quads[0] = *reinterpret_cast<const uint4*>(myQuads[n] + input);
      group.x[n].quads[1] = *reinterpret_cast<const uint4*>(myQuads[n] + input + secondHalf);
      group.x[n].terms = *reinterpret_cast<const int4*>(myTerms[n] + input);
    }
    barriers.ring.drained[cursor.stage].arriveWarp();
    cursor.advance(p.stages);
    inputCursor.advance(inputSlots);
  };

  for (int tile = share.firstTile, parity = 0; tile < share.endTile; tile += DECODE_TILES, parity ^= 1) {
    float sums[DECODE_TILES][OPERANDS][4] = {};
    for (int chunk = 0; chunk < share.chunks; chunk++) {
      Group<OPERANDS> group;
      read(group);
      addGroup<OPERANDS, FORM>(sums, group, four);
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
template <int OPERANDS, Form FORM>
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
    if (warp == 0) prefetchNext(p);
    return;
  }

  const uint32_t tiles = (p.outputs + TILE_ROWS - 1) / TILE_ROWS;
  Share share;
  share.firstTile = blockIdx.x * tiles / blocks;
  share.endTile = (blockIdx.x + 1) * tiles / blocks;
  share.chunks = p.inputs / HADAMARD_BLOCK;
  share.passRows = FORM == PAIRS ? p.columns / 2 : p.columns;
  share.layout = {int(p.columns)};
  share.records = reinterpret_cast<Record*>(memory);
  share.inputs = memory + p.stages * DECODE_TILES * sizeof(Record);
  share.partials =
      reinterpret_cast<float*>(share.inputs + (p.resident ? share.chunks : p.stages) * share.layout.bytes());
  if (warp < WORKERS) {
    multiply<OPERANDS, FORM>(p, share, *pinned(&barriers), warp);
  } else if (warp < WORKERS + FINISHERS) {
    finish<OPERANDS>(p, share, barriers, threadIdx.x - 32 * WORKERS);
  } else {
    fill(p, share, *pinned(&barriers));
  }
}

MF_KERNEL("product_decode_fast_single", kernel<1, SINGLE>);
MF_KERNEL("product_decode_fast_1", kernel<1, BYTES>);
MF_KERNEL("product_decode_fast_2", kernel<2, BYTES>);
MF_KERNEL("product_decode_fast_3", kernel<3, BYTES>);
MF_KERNEL("product_decode_fast_4", kernel<4, BYTES>);
MF_KERNEL("product_decode_exact_1", kernel<1, PAIRS>);
MF_KERNEL("product_decode_exact_2", kernel<2, PAIRS>);
MF_KERNEL("product_decode_exact_3", kernel<3, PAIRS>);
MF_KERNEL("product_decode_exact_4", kernel<4, PAIRS>);

}  // namespace product_decode
