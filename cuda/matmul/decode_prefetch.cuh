// Keeps memory busy between decode matmuls, by bringing weights into the L2 cache at a steady pace.
//
// A matmul's blocks are on their SMs for nearly the whole time since the matmul before it, and can read from
// the cache faster than memory fills it. So each asks for a run of its own weights, and then of those that it
// will have in the next matmul, a Record at a time and a little slower than memory serves them.
#pragma once

#include "decode_share.cuh"
#include "pacer.cuh"

namespace matmul_decode {

// A block's Records of one matrix, in the order in which it uses them.
template <typename R, int TILES>
struct Stream {
  const R* weights;
  int allTiles, blocks, chunks;

  // From one fraction of the way to another, so that all blocks take the same time. Whatever is left when the
  // workers are done is asked for at once if it is still `needed` then.
  MF_DEVICE void prefetch(float from, float to, float nanosecondsPerByte, Pacer& pacer, bool needed) const {
    const int2 share = tilesOfBlock(allTiles, blocks);
    const int tiles = share.y - share.x, begin = from * (tiles * chunks), end = to * (tiles * chunks);
    if (begin >= end) return;
    const uint32_t interval = nanosecondsPerByte * __fdividef(allTiles * sizeof(R), tiles);
    int set = begin / (TILES * chunks) * TILES, live = min(TILES, tiles - set);
    int chunk = (begin - set * chunks) / live, tile = (begin - set * chunks) % live;
#pragma unroll 1
    for (int left = end - begin; left > 0 && (pacer.awaitTurn(interval) || needed); left--) {
      prefetchRange(weights + (share.x + set + tile) * chunks + chunk, sizeof(R));
      if (++tile < live) continue;
      tile = 0;
      if (++chunk == chunks) chunk = 0, set += TILES, live = min(TILES, tiles - set);
    }
  }
};

// One thread calls this.
template <typename R, int TILES>
MF_DEVICE void prefetchWeights(const DecodeMatmulParams& p, Barrier* done) {
  if (blockIdx.y > 0 || p.nanosecondsPerByte == 0.0f) return;
  const Stream<R, TILES> own{static_cast<const R*>(p.weights), int(p.outputs + TILE_ROWS - 1) / TILE_ROWS,
                             int(gridDim.x), int(p.inputs / K_TILE)};
  const Stream<R, TILES> next{static_cast<const R*>(p.nextWeights), int(p.nextTiles), int(gridDim.x),
                              int(p.nextChunks)};
  prefetchAsPlanned(p, own, next, done);
}

}  // namespace matmul_decode
