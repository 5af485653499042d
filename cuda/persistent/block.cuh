// What the warps of one block of persistent.cu share.
#pragma once

#include "../pipeline.cuh"
#include "bank.cuh"

namespace persistent {

// The workers are TEAMS teams, which take tiles in turn. After them come the helpers.
constexpr int TEAMS = 2, WORKERS = TEAMS * CHUNK_GROUPS;
enum Helper { FINISHER = WORKERS, FETCHER, FILLER, WARPS };
static_assert(32 * WARPS == PERSISTENT_THREADS);

// The most Records in a stage of the ring. They are all of one tile.
constexpr int STAGE = PERSISTENT_STAGE_RECORDS;
// The most tiles that a block has claimed and not finished.
constexpr int QUEUE = 16;
// So the ring fills before a slot is used again that a team has yet to pass over.
static_assert(PERSISTENT_MAX_STAGES + TEAMS <= QUEUE);

MF_DEVICE int chunksOf(const Params& p, int matmul) {
  return (matmul == OUT ? p.mixed : matmul == DOWN ? p.inner : p.hidden) / K_TILE;
}

// A tile of one matmul.
struct Tile {
  uint32_t id;

  MF_DEVICE static Tile of(int matmul, int index) { return {uint32_t(matmul << 24 | index)}; }
  MF_DEVICE int matmul() const { return id >> 24; }
  MF_DEVICE uint32_t index() const { return id & 0xffffff; }
};

// What the finisher needs for each of a tile's outputs.
enum Operand { SIGN, GAIN, RESIDUAL, OPERANDS };

// A tile on its way through the block.
struct Slot {
  // The first three pass once `tile`, `operands` and `chains` are written.
  Barrier claimed, fetched, summed, finished;
  Tile tile;
  alignas(16) float operands[OPERANDS][TILE_ROWS];
  float chains[CHUNK_GROUPS][TILE_ROWS];
};

struct Block {
  Slot slots[QUEUE];
  Ring<PERSISTENT_MAX_STAGES> ring;
  // Each group's sum of squares for the two norms, and its part of the block's output of a side projection.
  float squares[2][PERSISTENT_MAX_CHUNKS][CHUNK_GROUPS];
  float sideSums[PERSISTENT_MAX_CHUNKS][CHUNK_GROUPS];
  // The workers have a matmul's input. For END, they have read their last weights.
  Barrier ready[END + 1];
  volatile uint32_t lastClaim;

  MF_DEVICE Slot& slot(uint32_t n) { return slots[n % QUEUE]; }
  MF_DEVICE static uint32_t parity(uint32_t n) { return n / QUEUE % 2; }

  // The block's n-th, once the filler has claimed it.
  MF_DEVICE Tile tile(uint32_t n) {
    slot(n).claimed.wait(parity(n));
    return slot(n).tile;
  }

  // The whole block calls this.
  MF_DEVICE void init() {
    const int warp = threadIdx.x / 32, lane = laneId();
    if (warp == 1 && lane < QUEUE) {
      Slot& own = slots[lane];
      own.claimed.init(1), own.fetched.init(32), own.summed.init(CHUNK_GROUPS), own.finished.init(1);
    }
    if (warp == 2 && lane <= END) ready[lane].init(WORKERS);
    ring.init(CHUNK_GROUPS);
  }
};
static_assert(sizeof(Block) <= PERSISTENT_STATIC_BYTES);

}  // namespace persistent
