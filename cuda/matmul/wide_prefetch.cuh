// A wide matmul leaves no registers for the next kernels, so most of their blocks start only when their input
// exists. Once its filling warps are done, they bring what those blocks read first into the L2 cache.
#pragma once

#include "wide_share.cuh"

namespace matmul_wide {

#if __CUDA_ARCH__ >= 900

// That quarter of each matrix that the delta net starts on. A lane takes one.
MF_DEVICE void prefetchStates(const WideMatmulParams& p, int quarter) {
  constexpr uint32_t ENTRIES = DELTA_HEAD * DELTA_HEAD;
  const uint32_t head = (laneId() * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (head >= p.stateHeads) return;
  const size_t matrix = size_t(p.segments[head / p.valueHeads].slot) * p.valueHeads + head % p.valueHeads;
  prefetchRange(p.matrices + matrix * ENTRIES + quarter * ENTRIES / 4, ENTRIES * sizeof(float) / 4);
}

// The first two Records of that tile of each set in the next matmul's first round.
template <typename R>
MF_DEVICE void prefetchWeights(const WideMatmulParams& p, int quarter) {
  const uint32_t sets = (p.nextTiles + SET_TILES - 1) / SET_TILES, blocks = gridDim.x * gridDim.y;
#pragma unroll 1
  for (uint32_t own = blockIdx.y * gridDim.x + blockIdx.x; own < p.nextShares; own += blocks) {
    const uint32_t set = firstSetOf(own, sets, p.nextShares) + laneId(), tile = SET_TILES * set + quarter;
    if (laneId() < WIDE_SETS && set < firstSetOf(own + 1, sets, p.nextShares) && tile < p.nextTiles)
      prefetchRange(static_cast<const R*>(p.nextWeights) + tile * p.nextChunks,
                    min(2u, p.nextChunks) * sizeof(R));
  }
}

#endif

}  // namespace matmul_wide
