// matmul_wide: matmul_decode for two passes of 32 columns at once, with the same bits. Hopper only.
//
// Work    A block takes an even share of the sets of four tiles, WIDE_SETS at a time. Each set has a warp
//         group, which unpacks a weight once for 64 columns, and all share one copy of the activations. One
//         more warp group fills the ring.
// Sums    matmul_decode's. Registers hold only two of its eight chains, so the inputs are walked four times,
//         and a stage has one pair of groups from one chunk. Where sets are too few for every SM, the four
//         blocks of a cluster take the same sets and one walk each.
// Bound   The register file. A wgmma's sums take its ports, and so do the three instructions that scale each
//         of them, so their times add up: 255 cycles for a group of a set, 128 of them the wgmma's.

#include "../side_project.cuh"
#include "group_mma.cuh"
#include "wide_outputs.cuh"
#include "wide_prefetch.cuh"

namespace matmul_wide {

#if __CUDA_ARCH__ >= 900

// All the workers call this. Each of the block's rows gets the factor of its norm.
template <int ROWS>
MF_DEVICE void findFactors(const WideMatmulParams& p, int chunks, float* factors) {
  if (threadIdx.x < ROWS) {
    const float* squares =
        static_cast<const float*>(p.x) + min(ROWS * blockIdx.y + threadIdx.x, p.rows - 1) * chunks;
    float sum = 0.0f;
    for (int first = 0; p.normed && first < chunks; first += 8) {
#pragma unroll
      for (int i = 0; i < 8; i++) sum += first + i < chunks ? squares[first + i] : 0.0f;
    }
    factors[threadIdx.x] = p.normed ? rsqrtf(sum) : 1.0f;
  }
  asm volatile("bar.sync 1, %0;" ::"n"(32 * WORKERS) : "memory");
}

template <Form FORM, typename R, bool CLUSTER>
MF_DEVICE void multiply(const WideMatmulParams& p, const Share<R, CLUSTER>& share, Signals& signals,
                        int worker) {
  // Each warp group asks for the inputs of one early stage.
  const int early = worker / SET_TILES, firstSets = min(WIDE_SETS, share.endSet - share.firstSet);
  awaitInputs();
  if (early < share.chunks && isLeader())
    copyInputs(p, share, signals, early, share.firstPair(), early, firstSets, worker % SET_TILES);
  findFactors<FORM == PAIRS ? WIDE_COLUMNS / 2 : WIDE_COLUMNS>(p, share.chunks, signals.factors);
  if (CLUSTER) fenceBarriers(), arriveUnordered();
  // Where no block has a set for the last warp group, that one finishes the side projection alone.
  if (p.outputs > (WIDE_SETS - 1) * SET_TILES * TILE_ROWS * (gridDim.x * share.PAIRS / CHAIN_PAIRS)) {
    finishSide(p, worker, WORKERS);
  } else if (worker >= WORKERS - SET_TILES) {
    finishSide(p, worker % SET_TILES, SET_TILES);
  }
  if (worker / SET_TILES >= firstSets) return;
  const int lane = laneId(), four = pinned(4 + p.gateUp / 2);
  const auto& mine = share.stages->tiles[worker];
  const char* myCodes = pinned(reinterpret_cast<const R*>(mine.codes)->laneAt(0, lane));
  const char* myScales = pinned(reinterpret_cast<const char*>(mine.scales[0] + lane / 4));
  const char* mySteps = pinned(reinterpret_cast<const char*>(share.stages->steps[0] + 2 * (lane % 4)));
  const uint64_t inputs = describeOperand(pinned(sharedAddress(share.stages)));

  // Gives the next stage's offset. As in matmul_decode, a stage goes back in the turn after its own.
  Cursor cursor;
  Barrier* held = &signals.ring.drained[WIDE_STAGES];
  const auto acquire = [&] {
    __syncwarp();
    held->arriveIf(lane == 0);
    const uint32_t stage = cursor.stage;
    signals.ring.filled[stage].wait(cursor.parity);
    held = &signals.ring.drained[stage];
    cursor.advance(share.STAGES);
    return stage * uint32_t(sizeof(Stage<R>));
  };
  const auto addGroup = [&](float (&totals)[OPERANDS][4], uint32_t stage, int chain) {
    uint4 codes = R::codesOf(R::stored(myCodes + stage + chain * sizeof(mine.codes[0])));
    uint32_t a[4][4];
#pragma unroll
    for (int field = 3; field >= 0; field--) takeTops(a[field], codes, four);
#pragma unroll
    for (int field = 0; field < 4; field++) holdRegisters(a[field]);
    const float2 weightScales =
        __half22float2(*reinterpret_cast<const half2*>(myScales + stage + chain * sizeof(mine.scales[0])));
    int sums[4 * OPERANDS];
    multiplyGroup(sums, a,
                  inputs >> 32 << 32 | uint32_t(inputs) + (stage + chain * WIDE_COLUMNS * GROUP) / 16);
    const float2* steps = reinterpret_cast<const float2*>(mySteps + stage) + chain * WIDE_COLUMNS / 2;
#pragma unroll
    for (int n = 0; n < OPERANDS; n++) addScaled<FORM>(totals[n], sums + 4 * n, weightScales, steps[4 * n]);
  };

  const auto sumPair = [&](float (&sums)[OPERANDS][4]) {
    float chains[2][OPERANDS][4] = {};
#pragma unroll 1
    for (int left = share.chunks; left > 0; left--) {
      const uint32_t stage = acquire();
      addGroup(chains[0], stage, 0);
      addGroup(chains[1], stage, 1);
    }
#pragma unroll
    for (int i = 0; i < 4 * OPERANDS; i++)
      sums[i / 4][i % 4] = chains[0][i / 4][i % 4] + chains[1][i / 4][i % 4];
  };

  const int rounds = (share.endSet - share.firstSet - worker / SET_TILES + WIDE_SETS - 1) / WIDE_SETS;
  const auto tileOf = [&](int round) { return SET_TILES * share.firstSet + WORKERS * round + worker; };
  float sums[OPERANDS][4];
  if constexpr (CLUSTER) {
    Inbox* inboxes = reinterpret_cast<Inbox*>(share.stages + share.STAGES) + 2 * worker;
    FillBarrier* received = signals.received + 2 * worker;
    // A round is stored after the next one's matmul, by when its sums have come.
#pragma unroll 1
    for (int round = 0; round <= rounds; round++) {
      if (round < rounds) sumPair(sums);
      if (round == 0) {
        awaitCluster();
      } else {
        const Outputs<FORM, OWNED> outputs(p, tileOf(round - 1), OWNED * share.firstPair());
        received[(round - 1) % 2].wait((round - 1) / 2 % 2);
        float totals[OWNED][4];
        addReceived(totals, inboxes[(round - 1) % 2]);
        outputs.store(totals, signals.factors);
      }
      if (round < rounds) sendSums(inboxes[round % 2], received[round % 2], sums, share.firstPair());
    }
  } else {
    for (int round = 0; round < rounds; round++) {
      float totals[OPERANDS][4] = {};
#pragma unroll 1
      for (int pair = 0; pair < CHAIN_PAIRS; pair++) {
        sumPair(sums);
#pragma unroll
        for (int i = 0; i < 4 * OPERANDS; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
      }
      Outputs<FORM, OPERANDS>(p, tileOf(round), 0).store(totals, signals.factors);
    }
  }
  // A warp with no tile in the last round still gives its stages back.
  if (share.firstSet + rounds * WIDE_SETS >= share.endSet) return;
#pragma unroll 1
  for (int left = share.PAIRS * share.chunks; left > 0; left--) acquire();
}

template <typename R, Form FORM, bool CLUSTER>
MF_DEVICE void run(const WideMatmulParams& p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Signals signals;
  startNext();
  const uint32_t sets = (p.outputs - 1) / (SET_TILES * TILE_ROWS) + 1, ranks = CLUSTER ? CHAIN_PAIRS : 1;
  const uint32_t own = blockIdx.x / ranks, shares = gridDim.x / ranks;
  const Share<R, CLUSTER> share{firstSetOf(own, sets, shares), firstSetOf(own + 1, sets, shares),
                                int(p.inputs / K_TILE),
                                reinterpret_cast<Stage<R>*>(memory + (-sharedAddress(memory) & 1023))};
  if (threadIdx.x <= WIDE_STAGES)
    signals.ring.drained[threadIdx.x].init(SET_TILES * min(WIDE_SETS, share.endSet - share.firstSet));
  if (CLUSTER && threadIdx.x < 2 * WORKERS) signals.received[threadIdx.x].init(1);
  FillBarrier::initEach(signals.ring.filled, SET_TILES);
  const int warp = warpId();
  if (warp >= WORKERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (CLUSTER) arriveUnordered();
    if (isLeader()) fill(p, share, signals, warp - WORKERS);
    __syncwarp();
    prefetchWeights<R>(p, warp - WORKERS);
    prefetchStates(p, warp - WORKERS);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    multiply<FORM>(p, share, *pinned(&signals), warp);
  }
}

template <typename R, Form FORM>
__global__ void __launch_bounds__(128 * (WIDE_SETS + 1), 1)
    kernel(const __grid_constant__ WideMatmulParams p) {
  run<R, FORM, false>(p);
}

template <typename R, Form FORM>
__global__ void __cluster_dims__(CHAIN_PAIRS) __launch_bounds__(128 * (WIDE_SETS + 1), 1)
    inCluster(const __grid_constant__ WideMatmulParams p) {
  run<R, FORM, true>(p);
}

#else

// Never launched: other GPUs run matmul_decode's passes.
template <typename R, Form FORM>
__global__ void kernel(const __grid_constant__ WideMatmulParams) {
  __trap();
}

template <typename R, Form FORM>
__global__ void inCluster(const __grid_constant__ WideMatmulParams) {
  __trap();
}

#endif

MF_KERNEL("matmul_wide_fast", kernel<Record, BYTES>);
MF_KERNEL("matmul_wide_exact", kernel<Record, PAIRS>);
MF_KERNEL("matmul_wide_trits_fast", kernel<TritRecord, BYTES>);
MF_KERNEL("matmul_wide_trits_exact", kernel<TritRecord, PAIRS>);
MF_KERNEL("matmul_wide_cluster_fast", inCluster<Record, BYTES>);
MF_KERNEL("matmul_wide_cluster_exact", inCluster<Record, PAIRS>);
MF_KERNEL("matmul_wide_cluster_trits_fast", inCluster<TritRecord, BYTES>);
MF_KERNEL("matmul_wide_cluster_trits_exact", inCluster<TritRecord, PAIRS>);

static const bool counted =
    countClustersOf((const void*)inCluster<Record, BYTES>, CLUSTER_BLOCKS, 128 * (WIDE_SETS + 1));

}  // namespace matmul_wide
