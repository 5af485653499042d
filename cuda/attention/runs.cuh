// Which rows, and which of their splits, a block of `attend` takes.
#pragma once

#include "kind.cuh"

namespace attention {

// Some rows of a segment, the `skipped` before them, and this block's place among those that share their
// splits.
struct Run {
  SegmentRecord segment;
  int skipped, block, blocks;
};

// Each segment's rows fall into runs of `length`, and false means that this block has none. The last runs,
// which see the most keys, start first. With `sharedBlocks`, a run has blocks in proportion to its keys, all
// along z. Otherwise it has the grid's width. The whole warp calls this.
MF_DEVICE bool findRun(const AttendParams& p, int length, Run& run) {
  int index = gridDim.z - 1 - blockIdx.z;
  run.block = blockIdx.x, run.blocks = gridDim.x;
  if (p.segmentCount == 1) {
    run.segment = p.segments[0], run.skipped = index * length;
    return run.skipped < run.segment.rows;
  }
  const auto runsAndTiles = [&](int at) {
    const SegmentRecord& segment = p.segments[min(at, p.segmentCount - 1)];
    const bool wanted = at < p.segmentCount && !isShort(p, segment);
    return int2{wanted ? (segment.rows + length - 1) / length : 0,
                (segment.start + segment.rows - 1) / KEY_TILE + 1};
  };
  float blocksPerTile = 0.0f;
  if (p.sharedBlocks) {
    int tiles = 0;
#pragma unroll 8
    for (int first = 0; first < p.segmentCount; first += 32) {
      const int2 size = runsAndTiles(first + laneId());
      tiles += size.x * size.y;
    }
    tiles = __reduce_add_sync(ALL_LANES, tiles);
    if (tiles == 0) return false;
    blocksPerTile = __fdividef(p.sharedBlocks, tiles);
  }
  for (int first = 0; first < p.segmentCount; first += 32) {
    const int2 size = runsAndTiles(first + laneId());
    // A power of two, which divides the splits evenly.
    const int each = 1 << 31 - __clz(max(1, min(int(p.splits), int(size.y * blocksPerTile)))),
              own = size.x * each;
    int end = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, step);
      if (laneId() >= step) end += before;
    }
    const int lane = __ffs(__ballot_sync(ALL_LANES, index < end)) - 1;
    if (lane >= 0) {
      index -= __shfl_sync(ALL_LANES, end - own, lane);
      if (p.sharedBlocks) {
        run.blocks = __shfl_sync(ALL_LANES, each, lane);
        run.block = index % run.blocks, index /= run.blocks;
      }
      run.segment = p.segments[first + lane], run.skipped = index * length;
      return true;
    }
    index -= __shfl_sync(ALL_LANES, end, 31);
  }
  return false;
}

}  // namespace attention
