// matmul_prefill: out = residual + W x, or silu(gate) * up, for many rows of F16 activations.
//
// Work    One block per 64 GROUPS outputs x TOKENS rows. Each warp reads its tile's codes straight into
//         registers and widens them to F16 with the scale folded in, which is exact. Activations pass through
//         a ring in shared memory. While one warp group widens, the others keep the tensor cores busy.
// Sums    F32, over the inputs in order, whatever the tile.
// Bound   Tensor cores: 2 operations a weight for each row.

#include "../mma.cuh"
#include "../pipeline.cuh"
#include "prefill_tile.cuh"

namespace matmul_prefill {

constexpr int STEPS = GROUP / 16;

// Codes `field` of bytes 0 and 2 as F16 weights. Flipped back and under the exponent of 1024, a code
// counts 4^field.
MF_DEVICE uint32_t widen(uint32_t word, int field, half2 scale) {
  uint32_t biased;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;"
      : "=r"(biased)
      : "r"(word), "r"(0x00030003u << 2 * field), "r"(0x64006400u | 0x00010001u << 2 * field));
  const float unit = 1.0f / (1 << 2 * field);
  const half2 level =
      __hfma2(asHalves(biased), __float2half2_rn(unit), __float2half2_rn(-1024.0f * unit - 1.0f));
  return asWord(__hmul2(level, scale));
}

// sums += one group of weights times the two slabs of activations at `slabs`.
template <int TOKENS>
MF_DEVICE void addGroup(float (&sums)[TOKENS / 2], GroupWeights w, uint32_t slabs, FillBarrier& filled,
                        uint32_t parity) {
  const half2 upper = __low2half2(w.scales), lower = __high2half2(w.scales);
  uint32_t a[STEPS][4];
#pragma unroll
  for (int s = 0; s < STEPS; s++) {
    const uint32_t first = s < 4 ? w.codes.x : w.codes.y, second = s < 4 ? w.codes.z : w.codes.w;
    a[s][0] = widen(first, s % 4, upper), a[s][1] = widen(second, s % 4, lower);
    a[s][2] = widen(first >> 8, s % 4, upper), a[s][3] = widen(second >> 8, s % 4, lower);
  }
  filled.wait(parity);
#if __CUDA_ARCH__ >= 900
#pragma unroll
  for (int s = 0; s < STEPS; s++)
    asm volatile("" : "+r"(a[s][0]), "+r"(a[s][1]), "+r"(a[s][2]), "+r"(a[s][3]));
  beginGroupMmas();
#pragma unroll
  for (int s = 0; s < STEPS; s++) {
    startGroupMma<TOKENS>(sums, a[s], slabs + s / 4 * TOKENS * SLAB_ROW_BYTES + s % 4 * 32);
  }
  finishGroupMmas(sums);
#else
#pragma unroll
  for (int s = 0; s < STEPS; s += 2) {
    const uint32_t from =
        slabs + s / 4 * TOKENS * SLAB_ROW_BYTES + swizzledPiece(laneId() % 8, 2 * (s % 4) + laneId() / 8);
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n++) {
      const uint4 b = loadMatrices(from + 8 * n * SLAB_ROW_BYTES);
      mmaHalves(sums + 4 * n, a[s], b.x, b.y);
      mmaHalves(sums + 4 * n, a[s + 1], b.z, b.w);
    }
  }
#endif
}

template <typename R, int GROUPS, int TOKENS>
__global__ void __launch_bounds__(128 * GROUPS, 1) kernel(MatmulParams p) {
  constexpr int SLAB_BYTES = TOKENS * SLAB_ROW_BYTES;
  // A stage is refilled two groups after it was read, by when the slowest warp has usually left it.
  constexpr int AHEAD = PREFILL_STAGES - 2;
  extern __shared__ __align__(128) char memory[];
  __shared__ Ring<PREFILL_STAGES> ring;
  startNext();
  char* stages = memory + (-sharedAddress(memory) & 1023);
  const int warp = warpId(), groups = p.inputs / GROUP;
  const int tile = blockIdx.y * 4 * GROUPS + warp, firstRow = blockIdx.x * TOKENS;
  const TileRecords<R> records(p, tile);

  const auto fill = [&](int group) {
    const int stage = group % PREFILL_STAGES, lap = group / PREFILL_STAGES;
    const int bytes = min(TOKENS, int(p.rows) - firstRow) * SLAB_ROW_BYTES;
    if (lap > 0) ring.drained[stage].wait((lap - 1) % 2);
    if (isFiller()) {
      for (int half = 0; half < 2; half++) {
        const char* from =
            static_cast<const char*>(p.x) + (size_t(2 * group + half) * p.rows + firstRow) * SLAB_ROW_BYTES;
        ring.filled[stage].copy(stages + (2 * stage + half) * SLAB_BYTES, from, bytes);
      }
      ring.filled[stage].arriveExpecting(2 * bytes);
    }
    __syncwarp();
  };

  records.prefetchChunk(0);
  GroupWeights next = records.read(0);
  ring.init(4 * GROUPS);
  awaitInputs();
  if (warp == 0) {
    for (int group = 0; group < AHEAD; group++) fill(group);
  }

  float sums[TOKENS / 2] = {};
  Cursor cursor;
  for (int group = 0; group < groups; group++, cursor.advance(PREFILL_STAGES)) {
    const GroupWeights current{R::codesOf(next.codes), next.scales};
    next = records.read(min(group + 1, groups - 1));
    if (group % CHUNK_GROUPS == 0 && group + CHUNK_GROUPS < groups)
      records.prefetchChunk(group / CHUNK_GROUPS + 1);
    if (warp == 0 && group + AHEAD < groups) fill(group + AHEAD);
    const uint32_t slabs = sharedAddress(stages) + 2 * cursor.stage * SLAB_BYTES;
    addGroup<TOKENS>(sums, current, slabs, ring.filled[cursor.stage], cursor.parity);
    ring.drained[cursor.stage].arriveWarp();
  }
  storeTile<TOKENS>(p, sums, tile, firstRow);
}

MF_KERNEL("matmul_prefill_4x128", kernel<Record, 4, 128>);
MF_KERNEL("matmul_prefill_3x128", kernel<Record, 3, 128>);
MF_KERNEL("matmul_prefill_4x88", kernel<Record, 4, 88>);
MF_KERNEL("matmul_prefill_2x64", kernel<Record, 2, 64>);
MF_KERNEL("matmul_prefill_1x64", kernel<Record, 1, 64>);
MF_KERNEL("matmul_prefill_trits_3x128", kernel<TritRecord, 3, 128>);
MF_KERNEL("matmul_prefill_trits_1x64", kernel<TritRecord, 1, 64>);

}  // namespace matmul_prefill
