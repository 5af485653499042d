// repack: rows in the checkpoint's layout → Records (layout.cuh). Bits move; no value changes.
//
// Work    One block per Record, one warp per group.
// Bound   The copy to the device that precedes it.

#include "layout.cuh"

namespace repack {

// Quads (0, t) to (3, t) of four checkpoint words.
MF_DEVICE uint32_t gatherQuads(uint4 words, int t) {
  const auto spread = [t](uint32_t word) {
    const uint32_t quad = word >> 8 * t;
    return (quad & 3) | (quad >> 2 & 3) << 8 | (quad >> 4 & 3) << 16 | (quad >> 6 & 3) << 24;
  };
  return spread(words.x) | spread(words.y) << 2 | spread(words.z) << 4 | spread(words.w) << 6;
}

__global__ void kernel(RepackParams p) {
  awaitInputs();
  const int tile = blockIdx.y, warp = warpId(), g = laneId() / 4, t = laneId() % 4;
  const int upper = p.paired ? 8 * tile + g : TILE_ROWS * tile + g;
  const int lower = upper + (p.paired ? p.rows / 2 : 8);
  const int groups = p.inputs / GROUP, group = blockIdx.x * CHUNK_GROUPS + warp;
  const uint4* codes = reinterpret_cast<const uint4*>(p.codes);
  const uint4 *a = codes + 2 * (upper * groups + group), *b = codes + 2 * (lower * groups + group);

  Record& record = static_cast<Record*>(p.out)[tile * gridDim.x + blockIdx.x];
  record.codes[warp][laneId()] = {gatherQuads(a[0], t), gatherQuads(a[1], t), gatherQuads(b[0], t),
                                  gatherQuads(b[1], t)};
  const uint32_t scales = p.scales[upper * groups + group] | uint32_t(p.scales[lower * groups + group]) << 16;
  if (t == 0) record.scales[warp][g] = asHalves(scales);
}

MF_KERNEL("repack", kernel);

}  // namespace repack
