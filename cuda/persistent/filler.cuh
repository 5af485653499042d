// The thread of persistent.cu that claims tiles and copies their weights into the ring.
#pragma once

#include "../matmul/pacer.cuh"
#include "block.cuh"

namespace persistent {

// The figures here are fits to an H100. A wrong one costs time and nothing else.

// The Records that a block has under way. Polls and published results queue behind them, so there are more
// only while nothing waits for a result: in OUT, in GATE_UP up to its last tiles, and in NEXT_IN.
constexpr uint32_t FLYING = 7, HURRIED_FLYING = 8, LAST_TILES = 300;
// A team may wait for a stage only once that stage's last copy has landed.
static_assert(HURRIED_FLYING + 2 <= PERSISTENT_MIN_STAGES);
// The Records of a tile that are left when the next is claimed.
constexpr int CLAIM_AHEAD = 5;
// Blocks start up to this many nanoseconds apart. The first would take many of OUT's few tiles, and all would
// then wait for it, so none takes more than its share before then.
constexpr uint32_t START_SPREAD = 2500;
// The next launch's blocks read their first EARLY_TILES of gate/up while they wait. Every later tile has its
// last PREFETCHED Records brought into the L2 cache, one every PACE nanoseconds.
constexpr int EARLY_TILES = 3, PREFETCHED = 2, PACE = 190;

MF_DEVICE int tilesOf(const Params& p, int matmul) {
  return (matmul == GATE_UP ? 2 * p.inner : matmul == NEXT_IN ? p.outputs : p.hidden) / TILE_ROWS;
}

MF_DEVICE const Record* weightsOf(const Params& p, int matmul) {
  return static_cast<const Record*>(matmul == OUT       ? p.outWeights
                                    : matmul == GATE_UP ? p.gateUpWeights
                                    : matmul == DOWN    ? p.downWeights
                                                        : p.inWeights);
}

// Fills the ring, with a limit on the Records under way.
struct Copier {
  Ring<PERSISTENT_MAX_STAGES>& ring;
  Record* records;
  int stages;
  Cursor next{0, 1}, landing;
  // The Records under way, and two bits for the size of each of their stages, the oldest lowest.
  uint32_t flying = 0, sizes = 0, sizeBits = 0;

  MF_DEVICE void copy(const Record* from, int count, uint32_t mostFlying) {
    ring.drained[next.stage].wait(next.parity);
#pragma unroll 1
    for (flying += count; flying > mostFlying; flying -= sizes & 3, sizes >>= 2, sizeBits -= 2)
      ring.filled[landing.stage].wait(landing.parity), landing.advance(stages);
    sizes |= count << sizeBits, sizeBits += 2;
    ring.filled[next.stage].copy<true>(records + next.stage * STAGE, from, count * sizeof(Record));
    ring.filled[next.stage].arriveExpecting(count * sizeof(Record));
    next.advance(stages);
  }
};

// Takes the launch's next tile, which is asked for well before it is needed.
struct Claimer {
  Block& block;
  uint32_t *claims, answer;

  MF_DEVICE void ask() {
    asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;" : "=r"(answer) : "l"(claims) : "memory");
  }

  // Through shared memory, or the compiler would wait for the answer where it is asked for.
  MF_DEVICE int next() const {
    block.lastClaim = answer;
    return block.lastClaim + 1;
  }
};

// Memory would be idle until the next launch has its SMs. That launch reads what is prefetched here between
// its other Records, and so keeps memory busy while it catches up.
MF_DEVICE void prefetchNext(const Params& p, Block& block) {
  const int chunks = chunksOf(p, GATE_UP), count = min(PREFETCHED, chunks);
  Pacer pacer{&block.ready[END], Pacer::nanoseconds()};
#pragma unroll 1
  for (uint32_t tile = EARLY_TILES * gridDim.x + blockIdx.x; tile < p.nextTiles; tile += gridDim.x) {
    pacer.awaitTurn(PREFETCHED * PACE);
    prefetchRange(static_cast<const Record*>(p.nextWeights) + (tile + 1) * chunks - count,
                  count * sizeof(Record));
  }
}

MF_DEVICE void fill(const Params& p, Block& block, Record* records) {
  Claimer claimer{block, Bank(p, p.bank).claims()};
  claimer.ask();
  const uint32_t began = Pacer::nanoseconds();
  Copier copier{block.ring, records, int(p.stages)};
  uint32_t queued = 0;
  const auto announce = [&](Tile tile) {
    Slot& slot = block.slot(queued);
    slot.finished.wait(block.parity(queued++) ^ 1);
    slot.tile = tile;
    slot.claimed.arrive();
  };

  // Tiles are numbered through the launch, and those of `matmul` run from `begin` to `end`.
  int matmul = OUT, begin = 0, end = tilesOf(p, OUT), chunks = chunksOf(p, OUT);
  const Record* weights = weightsOf(p, OUT);
  for (;;) {
    const int at = claimer.next();
    while (at >= end && ++matmul < END)
      chunks = chunksOf(p, matmul), weights = weightsOf(p, matmul), begin = end, end += tilesOf(p, matmul);
    if (matmul == END) break;
    announce(Tile::of(matmul, at - begin));

    const bool inMidst = matmul == NEXT_IN || (matmul == GATE_UP && end - at > LAST_TILES);
    const uint32_t mostFlying =
        matmul == OUT || (inMidst && block.ready[matmul].passed(0)) ? HURRIED_FLYING : FLYING;
    const bool pauses = matmul == OUT && queued * gridDim.x >= end;
    const Record* from = weights + (at - begin) * chunks;
    int left = chunks;
#pragma unroll 1
    for (; left > CLAIM_AHEAD; left -= STAGE, from += STAGE) copier.copy(from, STAGE, mostFlying);
    if (!pauses) claimer.ask();
#pragma unroll 1
    for (; left > 0; left -= STAGE, from += STAGE) copier.copy(from, min(left, STAGE), mostFlying);
    if (pauses) {
      while (Pacer::nanoseconds() - began < START_SPREAD) __nanosleep(32);
      claimer.ask();
    }
  }
  announce(Tile::of(END, 0));
  prefetchNext(p, block);
}

}  // namespace persistent
