// product_decode: out = residual + W x, or silu(gate) * up, for up to 64 rows of integer activations.
//
// Work    One block per multiprocessor takes an even share of the tiles, DECODE_TILES at a time. One warp
//         copies Records into a ring, starting before the input exists. Warp w of the other eight takes
//         group w of every chunk: weights are the A operand of an int8 mma, and up to eight columns its B.
// Sums    Each group's sum is an exact integer. A warp adds its groups in order, then the warps are added in
//         order, so a row's result does not depend on the number of rows or blocks.
// Bound   Memory bandwidth: 17/64 byte a weight, read once for every 32 columns.

#include "layout.cuh"
#include "mma.cuh"
#include "norm_project.cuh"
#include "pipeline.cuh"

namespace product_decode {

constexpr int WORKERS = 32 * DECODE_WARPS;
constexpr int SET_OUTPUTS = DECODE_TILES * TILE_ROWS;

// A block's share of the product, and where it keeps things in shared memory.
struct Share {
  int firstTile, endTile, chunks;
  ColumnChunk layout;
  Record* records;  // [stage][DECODE_TILES]
  char* inputs;     // A ColumnChunk for each stage, or if the input is resident, for each chunk.
  float* partials;  // [warp][row][PARTIAL_STRIDE]
};

using Stages = Ring<DECODE_MAX_STAGES>;

MF_DEVICE void fillRing(const DecodeProductParams& p, const Share& share, Stages& ring) {
  const Record* weights = static_cast<const Record*>(p.weights);
  const int inputBytes = share.layout.bytes();
  const char* x = static_cast<const char*>(p.x) + size_t(blockIdx.y) * share.chunks * inputBytes;
  const int steps = (share.endTile - share.firstTile + DECODE_TILES - 1) / DECODE_TILES * share.chunks;

  struct Place {
    int tile, chunk;
  };
  const auto next = [&](Place& at) {
    if (++at.chunk == share.chunks) at = {at.tile + DECODE_TILES, 0};
  };
  const auto tilesAt = [&](Place at) { return min(DECODE_TILES, share.endTile - at.tile); };
  const auto copyWeights = [&](Place at, int stage) {
    for (int i = 0; i < tilesAt(at); i++) {
      const Record* from = weights + size_t(at.tile + i) * share.chunks + at.chunk;
      ring.filled[stage].copy<true>(share.records + stage * DECODE_TILES + i, from, sizeof(Record));
    }
  };

  Place at{share.firstTile, 0};
  for (int stage = 0; stage < min(steps, int(p.stages)); stage++, next(at)) copyWeights(at, stage);
  awaitInputs();

  at = {share.firstTile, 0};
  Cursor cursor;
  for (int step = 0; step < steps; step++, next(at), cursor.advance(p.stages)) {
    if (step >= p.stages) {
      ring.drained[cursor.stage].wait(cursor.parity ^ 1);
      copyWeights(at, cursor.stage);
    }
    const bool withInput = !p.resident || step < share.chunks;
    if (withInput) {
      char* to = share.inputs + (p.resident ? at.chunk : cursor.stage) * inputBytes;
      ring.filled[cursor.stage].copy(to, x + at.chunk * inputBytes, inputBytes);
    }
    ring.filled[cursor.stage].seal(tilesAt(at) * sizeof(Record) + (withInput ? inputBytes : 0));
  }
}

// A lane's part of eight columns of one group.
struct Operand {
  uint4 quads[2];
  ColumnTerms terms[2];
};

// sums[0..1] are row g and sums[2..3] row g + 8. When EXACT, the lane's two columns are one row, in [0] and
// [2].
template <int OPERANDS, bool EXACT>
MF_DEVICE void addGroup(float (&sums)[OPERANDS][4], uint4 codes, half2 scales, const Operand (&x)[OPERANDS],
                        uint32_t four) {
  // a[m] has quads 2 m and 2 m + 1, of rows g and g + 8 in turn.
  uint32_t a[4][4], words[4] = {codes.x, codes.z, codes.y, codes.w};
#pragma unroll
  for (int field = 3; field >= 0; field--) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      a[i / 2 * 2 + field / 2][field % 2 * 2 + i % 2] = words[i] & 0xC0C0C0C0u;
      words[i] *= four;
    }
  }
  const float scale[2] = {__low2float(scales), __high2float(scales)};
#pragma unroll
  for (int n = 0; n < OPERANDS; n++) {
    const auto& [quads, terms] = x[n];
    int d[4] = {terms[0].offset, terms[1].offset, terms[0].offset, terms[1].offset};
    mmaBytes(d, a[0], quads[0].x, quads[0].y);
    mmaBytes(d, a[1], quads[0].z, quads[0].w);
    mmaBytes(d, a[2], quads[1].x, quads[1].y);
    mmaBytes(d, a[3], quads[1].z, quads[1].w);
#pragma unroll
    for (int i = 0; i < 4; i += EXACT ? 2 : 1) {
      const float sum = EXACT ? 256 * d[i] + d[i + 1] : d[i];
      sums[n][i] = fmaf(sum, scale[i / 2] * terms[i % 2].scale, sums[n][i]);
    }
  }
}

MF_DEVICE void syncWorkers() { asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory"); }

template <int OPERANDS, bool EXACT>
MF_DEVICE void multiply(const DecodeProductParams& p, const Share& share, Stages& ring) {
  const int warp = warpId(), lane = laneId(), g = lane / 4, t = lane % 4;
  const int columns = share.layout.columns, passRows = EXACT ? columns / 2 : columns;
  const int firstRow = blockIdx.y * passRows, rows = min(passRows, int(p.rows) - firstRow);
  const int width = p.paired ? p.outputs / 2 : p.outputs, perTile = p.paired ? 8 : TILE_ROWS;
  // Not a constant to the compiler, which would shift instead, in the unit that the masks already keep busy.
  const uint32_t four = 4 + p.paired / 2;
  const uint4* myCodes = pinned(&share.records->codes[warp][lane]);
  const half2* myScales = pinned(&share.records->scales[warp][g]);
  awaitInputs();

  Cursor cursor;
  for (int tile = share.firstTile; tile < share.endTile; tile += DECODE_TILES) {
    // Item i of the epilogue is row i / SET_OUTPUTS and the set's output i % SET_OUTPUTS.
    const int outputs = min(min(DECODE_TILES, share.endTile - tile) * perTile, width - tile * perTile);
    const auto isLive = [&](int item) { return item < rows * SET_OUTPUTS && item % SET_OUTPUTS < outputs; };
    const auto indexOf = [&](int item) {
      return size_t(firstRow + item / SET_OUTPUTS) * width + tile * perTile + item % SET_OUTPUTS;
    };
    const auto residualOf = [&](int item) {
      return p.hasResidual && isLive(item) ? p.residual[indexOf(item)] : 0.0f;
    };
    float residual = residualOf(threadIdx.x);

    float sums[DECODE_TILES][OPERANDS][4] = {};
    for (int chunk = 0; chunk < share.chunks; chunk++, cursor.advance(p.stages)) {
      ring.filled[cursor.stage].wait(cursor.parity);
      const char* input = share.inputs + (p.resident ? chunk : cursor.stage) * share.layout.bytes();
      Operand x[OPERANDS];
#pragma unroll
      for (int n = 0; n < OPERANDS; n++) {
        const int column = min(8 * n + g, columns - 1), pair = min(8 * n + 2 * t, columns - 2);
        x[n].quads[0] = *reinterpret_cast<const uint4*>(input + share.layout.quadsAt(warp, 0, column, t));
        x[n].quads[1] = *reinterpret_cast<const uint4*>(input + share.layout.quadsAt(warp, 1, column, t));
        const int4 terms = *reinterpret_cast<const int4*>(input + share.layout.termsAt(warp, pair));
        x[n].terms[0] = {__int_as_float(terms.x), terms.y};
        x[n].terms[1] = {__int_as_float(terms.z), terms.w};
      }
      uint4 codes[DECODE_TILES];
      half2 scales[DECODE_TILES];
#pragma unroll
      for (int i = 0; i < DECODE_TILES; i++) {
        const int record = cursor.stage * DECODE_TILES + i;
        codes[i] = myCodes[record * (sizeof(Record) / sizeof(uint4))];
        scales[i] = myScales[record * (sizeof(Record) / sizeof(half2))];
      }
      ring.drained[cursor.stage].arriveWarp();
#pragma unroll
      for (int i = 0; i < DECODE_TILES; i++) addGroup<OPERANDS, EXACT>(sums[i], codes[i], scales[i], x, four);
    }

    if (tile != share.firstTile) syncWorkers();
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) {
#pragma unroll
      for (int j = 0; j < 4; j += EXACT ? 2 : 1) {
        const int row = EXACT ? 4 * n + t : 8 * n + 2 * t + j % 2;
        if (row >= rows) continue;
        float* to = share.partials + (warp * passRows + row) * PARTIAL_STRIDE + 8 * (j / 2) + g;
#pragma unroll
        for (int i = 0; i < DECODE_TILES; i++) to[i * TILE_ROWS] = sums[i][n][j];
      }
    }
    syncWorkers();

    for (int item = threadIdx.x; item < rows * SET_OUTPUTS; item += WORKERS) {
      const auto total = [&](int at) {
        const float* from = share.partials + item / SET_OUTPUTS * PARTIAL_STRIDE + at;
        float sum = from[0];
#pragma unroll
        for (int w = 1; w < DECODE_WARPS; w++) sum += from[w * passRows * PARTIAL_STRIDE];
        return sum;
      };
      const float following = residualOf(item + WORKERS);
      if (isLive(item)) {
        const int output = item % SET_OUTPUTS, gate = output / 8 * TILE_ROWS + output % 8;
        p.out[indexOf(item)] = p.paired ? silu(total(gate)) * total(gate + 8) : total(output) + residual;
      }
      residual = following;
    }
  }
}

// The delta net's gates, off the critical path: one warp per output.
MF_DEVICE void projectSide(const DecodeProductParams& p, int block) {
  const NormProjectParams side{p.sideX, p.sideGain, p.sideWeights, p.sideOut,
                               p.rows,  p.inputs,   p.sideOutputs, p.sideEpsilon};
  const int first = block * DECODE_WARPS + warpId(), stride = p.sideBlocks * DECODE_WARPS;
  for (int output = first; output < side.outputs; output += stride) {
    for (int at = 32 * laneId(); at < side.inputs; at += 32 * 32) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(side.weights + size_t(output) * side.inputs + at));
    }
  }
  awaitInputs();
  for (int output = first; output < side.outputs; output += stride) {
    if (side.rows == 1) {
      normProjectTile<1, 1, 4>(side, 0, output);
      continue;
    }
    for (int row = 4 * blockIdx.y; row < side.rows; row += 4 * gridDim.y)
      normProjectTile<4, 1, 2>(side, row, output);
  }
}

template <int OPERANDS, bool EXACT>
__global__ void __launch_bounds__(WORKERS + 32, OPERANDS == 1 ? 3 : 1) kernel(DecodeProductParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Stages ring;
  startNext();
  const int blocks = gridDim.x - p.sideBlocks;
  const bool fills = warpId() == DECODE_WARPS;
  if (blockIdx.x >= blocks) {
    if (!fills) projectSide(p, blockIdx.x - blocks);
    return;
  }

  const uint32_t tiles = (p.outputs + TILE_ROWS - 1) / TILE_ROWS;
  Share share;
  share.firstTile = blockIdx.x * tiles / blocks;
  share.endTile = (blockIdx.x + 1) * tiles / blocks;
  share.chunks = p.inputs / HADAMARD_BLOCK;
  share.layout = {int(p.columns)};
  share.records = reinterpret_cast<Record*>(memory);
  share.inputs = pinned(memory + p.stages * DECODE_TILES * sizeof(Record));
  share.partials =
      reinterpret_cast<float*>(share.inputs + (p.resident ? share.chunks : p.stages) * share.layout.bytes());
  ring.init(DECODE_WARPS);
  if (fills) {
    fillRing(p, share, ring);
  } else {
    multiply<OPERANDS, EXACT>(p, share, *pinned(&ring));
  }
}

MF_KERNEL("product_decode_fast_1", kernel<1, false>);
MF_KERNEL("product_decode_fast_2", kernel<2, false>);
MF_KERNEL("product_decode_fast_3", kernel<3, false>);
MF_KERNEL("product_decode_fast_4", kernel<4, false>);
MF_KERNEL("product_decode_exact_1", kernel<1, true>);
MF_KERNEL("product_decode_exact_2", kernel<2, true>);
MF_KERNEL("product_decode_exact_3", kernel<3, true>);
MF_KERNEL("product_decode_exact_4", kernel<4, true>);

}  // namespace product_decode
