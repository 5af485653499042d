// A block's part of a wide matmul (matmul_wide.cu), and the warps that fill its ring.
#pragma once

#include "../layout.cuh"
#include "../pipeline.cuh"

namespace matmul_wide {

#if __CUDA_ARCH__ >= 900

constexpr int PASS_COLUMNS = WIDE_COLUMNS / 2, OPERANDS = WIDE_COLUMNS / 8;
constexpr int SET_TILES = 4, CHAIN_PAIRS = CHUNK_GROUPS / 2, WORKERS = SET_TILES * WIDE_SETS;
static_assert(CLUSTER_BLOCKS == CHAIN_PAIRS);

template <typename R>
struct alignas(1024) Stage {
  char inputs[2][WIDE_COLUMNS][GROUP];
  float steps[2][WIDE_COLUMNS];
  struct {
    char codes[2][sizeof(R::codes[0])];
    half2 scales[2][8];
  } tiles[WORKERS];
};
static_assert(sizeof(Stage<Record>) == WIDE_STAGE_BYTES && sizeof(Stage<TritRecord>) <= WIDE_STAGE_BYTES);

struct Signals {
  // The spare stage is what a worker gives back in its first turn.
  Ring<WIDE_STAGES + 1> ring;
  FillBarrier received[2 * WORKERS];
  float factors[WIDE_COLUMNS];
};

// A block takes every pair of chains, or if CLUSTER only the pair of its rank in a cluster.
template <typename R, bool CLUSTER>
struct Share {
  static constexpr int STAGES = CLUSTER ? CLUSTER_STAGES : WIDE_STAGES, PAIRS = CLUSTER ? 1 : CHAIN_PAIRS;
  int firstSet, endSet, chunks;
  Stage<R>* stages;

  MF_DEVICE static int firstPair() { return CLUSTER ? blockIdx.x % CHAIN_PAIRS : 0; }
};

// The larger shares go to the first blocks, which get the SMs that the rotation leaves free and start early.
MF_DEVICE int firstSetOf(uint32_t share, uint32_t sets, uint32_t shares) {
  return share * (sets / shares) + min(share, sets % shares);
}

// The weights of so many stages are asked for before the input exists. Workers ask for those stages' inputs,
// since copies are slow to start and a block that starts late is still asking for weights.
constexpr int EARLY_STAGES = WORKERS / SET_TILES;

// Asks for a quarter of a stage's inputs, and has the stage wait for a quarter of the tiles of `sets` too.
template <typename R, bool CLUSTER>
MF_DEVICE void copyInputs(const WideMatmulParams& p, const Share<R, CLUSTER>& share, Signals& signals,
                          int stage, int pair, int chunk, int sets, int quarter) {
  constexpr ColumnChunk LAYOUT{PASS_COLUMNS};
  const int chain = quarter / 2, column = quarter % 2 * PASS_COLUMNS;
  const int pass = min(2 * blockIdx.y + quarter % 2, p.passes - 1);
  const char* from = static_cast<const char*>(p.x) + squaresBytes(share.chunks) +
                     (pass * share.chunks + chunk) * LAYOUT.bytes();
  Stage<R>& to = share.stages[stage];
  FillBarrier& filled = signals.ring.filled[stage];
  filled.copy(to.inputs[chain][column], from + LAYOUT.pieceAt(2 * pair + chain, 0, 0), PASS_COLUMNS * GROUP);
  filled.copy(&to.steps[chain][column], from + LAYOUT.scaleAt(2 * pair + chain, 0), 4 * PASS_COLUMNS);
  filled.arriveExpecting(PASS_COLUMNS * (GROUP + 4) + sets * sizeof(to.tiles[0]));
}

// One lane of each of four warps calls this. It copies that tile of each set, and a quarter of the inputs.
template <typename R, bool CLUSTER>
MF_DEVICE void fill(const WideMatmulParams& p, const Share<R, CLUSTER>& share, Signals& signals,
                    int quarter) {
  const int chunks = share.chunks, early = min(EARLY_STAGES, chunks), lastTile = (p.outputs - 1) / TILE_ROWS;
  Cursor cursor{0, 1};
  for (int set = share.firstSet, step = 0; set < share.endSet; set += WIDE_SETS) {
    const int sets = min(WIDE_SETS, share.endSet - set);
#pragma unroll 1
    for (int pair = share.firstPair(); pair < share.firstPair() + share.PAIRS; pair++) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; chunk++, cursor.advance(share.STAGES)) {
        signals.ring.drained[cursor.stage].wait(cursor.parity);
#pragma unroll
        for (int i = 0; i < WIDE_SETS; i++) {
          if (i >= sets) break;
          const int tile = min(SET_TILES * (set + i) + quarter, lastTile);
          const R& from = static_cast<const R*>(p.weights)[tile * chunks + chunk];
          auto& to = share.stages[cursor.stage].tiles[SET_TILES * i + quarter];
          signals.ring.filled[cursor.stage].copy(to.codes, &from.codes[2 * pair], sizeof(to.codes));
          signals.ring.filled[cursor.stage].copy(to.scales, from.scales[2 * pair], sizeof(to.scales));
        }
        if (++step > early) copyInputs(p, share, signals, cursor.stage, pair, chunk, sets, quarter);
        if (step == early) awaitInputs();
      }
    }
  }
}

#endif

}  // namespace matmul_wide
