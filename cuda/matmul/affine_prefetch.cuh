// What decode_prefetch.cuh does, for affine matmuls: a launch asks for a run of its own weights, and then for
// the first of the next matmul's.
#pragma once

#include "affine_record.cuh"
#include "pacer.cuh"

namespace affine_matmul {

constexpr int WARPS = AFFINE_WARPS;

// A matrix in the order in which its blocks use it: each has a run of tiles, and takes WARPS slices of one
// tile after another.
template <typename Record>
struct Stream {
  const Record* records;
  uint32_t tiles, slices, blocks;

  // The launch's blocks share the part from one fraction to another. Whatever is left when the workers are
  // done is asked for at once if it is still `needed` then.
  MF_DEVICE void prefetch(float from, float to, float nanosecondsPerByte, Pacer& pacer, bool needed) const {
    const uint32_t most = (tiles + blocks - 1) / blocks, runs = (slices + WARPS - 1) / WARPS * most * blocks;
#pragma unroll 1
    for (uint32_t run = from * runs + blockIdx.y; run < to * runs; run += gridDim.y) {
      const uint32_t block = run % blocks, slice = run / blocks / most * WARPS;
      const uint32_t tile = block * tiles / blocks + run / blocks % most;
      if (tile >= (block + 1) * tiles / blocks) continue;
      const uint32_t bytes = min(WARPS, slices - slice) * sizeof(Record);
      if (!pacer.awaitTurn(nanosecondsPerByte * bytes * gridDim.y) && !needed) return;
      prefetchRange(records + tile * slices + slice, bytes);
    }
  }
};

// One thread calls this.
template <typename Record>
MF_DEVICE void prefetchWeights(const AffineMatmulParams& p, uint32_t tiles, uint32_t slices, Barrier* done) {
  if (p.nanosecondsPerByte == 0.0f) return;
  const Stream<Record> own{reinterpret_cast<const Record*>(p.data), tiles, slices, gridDim.y};
  const Stream<Record> next{static_cast<const Record*>(p.nextWeights), p.nextTiles, p.nextChunks,
                            p.nextBlocks};
  prefetchAsPlanned(p, own, next, done);
}

}  // namespace affine_matmul
