// The warps of persistent.cu that turn a tile's chains into results.
#pragma once

#include "../rotate.cuh"
#include "block.cuh"

namespace persistent {

MF_DEVICE uint32_t outputsInTile(int matmul) { return matmul == GATE_UP ? TILE_ROWS / 2 : TILE_ROWS; }

// Copies each tile's operands while its weights are still on their way. Four lanes take each Operand.
MF_DEVICE void fetchOperands(const Params& p, Block& block) {
  const uint32_t lane = laneId(), operand = lane / 4;
  if (blockIdx.x < 2 && isLeader()) prefetchRange(blockIdx.x ? p.inGain : p.gateUpGain, 4 * p.hidden);
  awaitInputs();
  uint32_t n = 0;
#pragma unroll 1
  for (int matmul = OUT; matmul < END; matmul++) {
    if (matmul == DOWN && blockIdx.x < p.sideOutputs && isLeader())
      prefetchRange(p.sideWeights + blockIdx.x * p.hidden, 4 * p.hidden);
    const float* from = operand == SIGN   ? (matmul == GATE_UP ? p.innerSigns : p.hiddenSigns)
                        : operand == GAIN ? (matmul == OUT ? p.gateUpGain : p.inGain)
                                          : (matmul == OUT ? p.residual : Bank(p, p.bank).stream(GATE_UP));
    const uint32_t outputs = outputsInTile(matmul);
    const uint32_t lanes = (matmul == GATE_UP ? 1 : matmul == NEXT_IN ? 0 : OPERANDS) * outputs / 4;
    for (Tile tile; (tile = block.tile(n)).matmul() == matmul; n++) {
      if (lane < lanes)
        copy16(block.slot(n).operands[0] + 4 * lane, from + tile.index() * outputs + lane % 4 * 4);
      block.slot(n).fetched.arriveAfterCopies();
    }
  }
  awaitAllCopies();
}

// A chunk's part of a norm's mean square.
MF_DEVICE float squaresOf(const Params& p, const Block& block, int matmul, int chunk) {
  return rotate::meanSquare(block.squares[matmul / 2][chunk], CHUNK_GROUPS, p.hidden) +
         (chunk == 0 ? p.epsilon : 0.0f);
}

MF_DEVICE float normFactor(const Params& p, const Block& block, int matmul) {
  const int chunks = p.hidden / K_TILE;
  const float own = squaresOf(p, block, matmul, min(laneId(), chunks - 1));
  float sum = 0.0f;
#pragma unroll
  for (int chunk = 0; chunk < PERSISTENT_MAX_CHUNKS; chunk++)
    sum += __shfl_sync(ALL_LANES, laneId() < chunks ? own : 0.0f, chunk);
  return rsqrtf(sum);
}

// Adds in the order of `finishSide`.
MF_DEVICE void storeSideOutput(const Params& p, const Block& block) {
  static_assert(PERSISTENT_MAX_CHUNKS == 8);
  float sums[2] = {};
  if (laneId() < p.hidden / K_TILE) {
#pragma unroll
    for (int group = 0; group < CHUNK_GROUPS; group++) sums[0] += block.sideSums[laneId()][group];
    sums[1] = squaresOf(p, block, NEXT_IN, laneId());
  }
  sumEachOverLanes<8>(sums);
  if (laneId() == 0) p.sideOut[blockIdx.x] = sums[0] * rsqrtf(sums[1]);
}

// A lane has one output of the block's n-th tile.
template <int MATMUL>
MF_DEVICE void finishTile(const Params& p, Block& block, uint32_t n, Tile tile, float factor) {
  const Bank bank(p, p.bank);
  Slot& slot = block.slot(n);
  const uint32_t outputs = outputsInTile(MATMUL), row = laneId() % TILE_ROWS,
                 at = tile.index() * outputs + row % outputs;
  float residual = 0.0f, weight = 1.0f;
  slot.fetched.wait(block.parity(n));
  if (MATMUL != NEXT_IN) {
    weight = slot.operands[SIGN][row % outputs];
    if (MATMUL != GATE_UP) weight *= slot.operands[GAIN][row], residual = slot.operands[RESIDUAL][row];
    // The fetcher may have come too early.
    if (MATMUL == DOWN && isUnwritten(residual)) residual = poll(bank.stream(GATE_UP) + at);
  }
  slot.summed.wait(block.parity(n));
  const auto pair = [&](int i) { return slot.chains[2 * i][row] + slot.chains[2 * i + 1][row]; };
  const float sum = (pair(0) + pair(1) + pair(2) + pair(3)) * factor;
  const float y = MATMUL == GATE_UP ? silu(sum) * __shfl_down_sync(ALL_LANES, sum, 8) : sum + residual;
  const float mixed = MATMUL == NEXT_IN ? y : mixLanes(mixLanes(mixLanes(y * weight, 1), 2), 4);
  if (laneId() < outputs) {
    if (MATMUL != NEXT_IN) publish(bank.input(MATMUL + 1) + bank.placeOf(at), mixed);
    if (!isNormed(MATMUL)) publish(bank.stream(MATMUL + 1) + at, y);
    if (MATMUL >= DOWN) (MATMUL == DOWN ? p.stream : p.out)[at] = y;
  }
  slot.finished.arriveWarp();
}

// Finishes the block's tiles of one matmul, from its n-th.
template <int MATMUL>
MF_DEVICE void finishMatmul(const Params& p, Block& block, uint32_t& n) {
  float factor = 1.0f;
  if (isNormed(MATMUL)) block.ready[MATMUL].wait(0), factor = normFactor(p, block, MATMUL);
  if (MATMUL == NEXT_IN && blockIdx.x < p.sideOutputs) storeSideOutput(p, block);
  for (Tile tile; (tile = block.tile(n)).matmul() == MATMUL; n++)
    finishTile<MATMUL>(p, block, n, tile, factor);
}

MF_DEVICE void finish(const Params& p, Block& block) {
  awaitInputs();
  uint32_t n = 0;
  finishMatmul<OUT>(p, block, n);
  // The delta net then replays its journal while the workers wait, and does not slow them.
  clearAndStartNext(p, 1 - p.bank);
  finishMatmul<GATE_UP>(p, block, n);
  finishMatmul<DOWN>(p, block, n);
  finishMatmul<NEXT_IN>(p, block, n);
}

}  // namespace persistent
