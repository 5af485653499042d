// stream_matmul: a dense matmul of up to 24 rows with a BF16 matrix.
//
// Work    A block takes an even share of the outputs, in sets of STREAM_TILES tiles. For each chunk of inputs
//         its ring brings eight rows of x for every operand, and then every tile of the set: loads of x that
//         went by themselves would wait behind all the weights in flight. Each warp copies an eighth of a
//         stage's rows, and multiplies an eighth of its inputs.
// Bound   Memory bandwidth: 2 bytes a weight.

#include "../pipeline.cuh"
#include "dense_tiles.cuh"

namespace stream_matmul {

constexpr int WARPS = 8, SLICE = 128, CHUNK = WARPS * SLICE, PIECES = SLICE / 32;

// Padding the rows would spread loads over the banks, but copies to such places are slower.
union Stage {
  uint4 weights[16][CHUNK / 8];
  float4 x[8][CHUNK / 4];
};
static_assert(sizeof(Stage) == STREAM_STAGE_BYTES);

// Odd rows read the second half first, so that eight lanes use different banks.
MF_DEVICE uint4 packEight(const float4* from, bool odd) {
  const uint4 read = packBrains(from[odd], from[!odd]);
  return odd ? uint4{read.z, read.w, read.x, read.y} : read;
}

// Walks through what a block's stages hold.
template <int OPERANDS>
struct Feeder {
  const DenseMatmulParams& p;
  DenseTiles<STREAM_TILES, OPERANDS> set;
  int input = 0, item = 0;

  MF_DEVICE bool done() const { return set.count() <= 0; }
  MF_DEVICE bool atX() const { return item < OPERANDS; }

  // The whole warp calls it.
  MF_DEVICE void fetch(Stage& stage, FillBarrier& filled) const {
    const int warp = warpId(), inputs = min(CHUNK, int(p.inputs) - input);
    if (!isFiller()) return;
    if (atX()) {
      const int row = 8 * item + warp, bytes = row < p.rows ? 4 * inputs : 0;
      if (bytes > 0) filled.copy(stage.x[warp], p.x + row * p.inputs + input, bytes);
      return filled.arriveExpecting(bytes);
    }
    int bytes = 0;
#pragma unroll
    for (int row = warp; row < 16; row += WARPS) {
      const int i = 16 * (item - OPERANDS) + row;
      if (set.outputOf(i) >= set.endOutput) break;
      filled.copy<true>(stage.weights[row], p.data + (size_t(set.weightRow(i)) * p.inputs + input) / 2,
                        2 * inputs);
      bytes += 2 * inputs;
    }
    filled.arriveExpecting(bytes);
  }

  MF_DEVICE void advance() {
    if (++item < OPERANDS + set.count()) return;
    item = 0;
    if ((input += CHUNK) < p.inputs) return;
    input = 0;
    set.advance();
  }
};

template <int OPERANDS>
__global__ void __launch_bounds__(32 * WARPS) kernel(const __grid_constant__ DenseMatmulParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ FillBarrier filled[STREAM_MAX_STAGES];
  Stage* stages = reinterpret_cast<Stage*>(memory);
  startNext();
  FillBarrier::initEach(filled, WARPS);
  const int warp = warpId(), g = laneId() / 4, t = laneId() % 4,
            stageCount = dynamicSharedBytes() / sizeof(Stage);
  auto set = DenseTiles<STREAM_TILES, OPERANDS>::shareOf(p);
  Feeder<OPERANDS> feeder{p, set};

  // The first lap's weights are asked for before x exists.
  Feeder<OPERANDS> early = feeder;
  for (int i = 0; i < stageCount && !early.done(); i++, early.advance()) {
    if (!early.atX()) early.fetch(stages[i], filled[i]);
  }
  awaitInputs();
  for (int i = 0; i < stageCount && !feeder.done(); i++, feeder.advance()) {
    if (feeder.atX()) feeder.fetch(stages[i], filled[i]);
  }

  Cursor cursor;
  const auto consume = [&](bool hasInputs, auto use) {
    filled[cursor.stage].wait(cursor.parity);
    if (hasInputs) use(stages[cursor.stage]);
    fenceCopies();
    __syncthreads();
    if (!feeder.done()) feeder.fetch(stages[cursor.stage], filled[cursor.stage]), feeder.advance();
    cursor.advance(stageCount);
  };
  for (; set.count() > 0; set.advance()) {
    float sums[STREAM_TILES][OPERANDS][4] = {};
#pragma unroll 1
    for (int input = 0; input < p.inputs; input += CHUNK) {
      const bool hasInputs = input + SLICE * warp < p.inputs;
      // The order of inputs within an mma is free, so a lane takes eight adjacent ones from each piece.
      const int first = SLICE / 8 * warp + t;
      uint4 x[OPERANDS][PIECES];
#pragma unroll
      for (int n = 0; n < OPERANDS; n++) {
        consume(hasInputs, [&](const Stage& stage) {
#pragma unroll
          for (int i = 0; i < PIECES; i++) x[n][i] = packEight(stage.x[g] + 2 * (first + 4 * i), g % 2);
        });
      }
#pragma unroll
      for (int tile = 0; tile < STREAM_TILES; tile++) {
        if (tile == set.count()) break;
        consume(hasInputs, [&](const Stage& stage) {
#pragma unroll
          for (int i = 0; i < PIECES; i++) {
            const uint4 upper = stage.weights[g][first + 4 * i], lower = stage.weights[g + 8][first + 4 * i];
#pragma unroll
            for (int n = 0; n < OPERANDS; n++) addEight(sums[tile][n], upper, lower, x[n][i]);
          }
        });
      }
    }
    set.template store<WARPS>(sums);
  }
}

MF_KERNEL("stream_matmul_1", kernel<1>);
MF_KERNEL("stream_matmul_3", kernel<3>);

}  // namespace stream_matmul
