// The warps of persistent.cu that multiply. Each has one chain of its team's tile, as in matmul_decode.cu.
#pragma once

#include "../matmul/group_sums.cuh"
#include "inputs.cuh"

namespace persistent {

struct Chain {
  static constexpr int CHUNK_BYTES = CHUNK_GROUPS * sizeof(Input);

  const char *quads, *scale;
  // Of rows g and g + 8.
  float totals[2] = {};

  // Column 0 has the inputs of two fields and column 1 those of the other two, which halves the reads of
  // shared memory.
  MF_DEVICE Chain(const Input* input, uint32_t lane)
      : quads(reinterpret_cast<const char*>(input->quads) + lane % 4 * 32 + lane / 4 % 2 * 16),
        scale(reinterpret_cast<const char*>(&input->scale)) {}

  // Adds COUNT Records, as `GroupSums::sumInPlace` does. `four` is as in `takeTops`.
  template <int COUNT>
  MF_DEVICE void add(const char* codes, const char* scales, int four) {
    uint4 w[COUNT], x[COUNT];
    int sums[COUNT][4] = {};
#pragma unroll
    for (int field = 0; field < 4; field++) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        if (field == 0) {
          w[i] = Record::stored(codes + i * sizeof(Record));
          x[i] = *reinterpret_cast<const uint4*>(quads + i * CHUNK_BYTES);
        }
        const int offset = field == 3 ? reinterpret_cast<const int*>(scale + i * CHUNK_BYTES)[1] : 0;
#pragma unroll
        for (int row = 0; row < 4 && field > 0; row += 2)
          sums[i][row + field / 2] = sums[i][row + (field - 1) / 2] * four + offset;
        addInPlace(sums[i], w[i], field, field % 2 ? uint2{x[i].z, x[i].w} : uint2{x[i].x, x[i].y});
      }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++, quads += CHUNK_BYTES, scale += CHUNK_BYTES) {
      const float2 weights = __half22float2(*reinterpret_cast<const half2*>(scales + i * sizeof(Record)));
      const float input = *reinterpret_cast<const float*>(scale);
      totals[0] = fmaf(sums[i][1], weights.x * input, totals[0]);
      totals[1] = fmaf(sums[i][3], weights.y * input, totals[1]);
    }
  }
};

// A worker's place among the block's tiles, and in its ring.
struct Place {
  uint32_t n = 0;
  Cursor cursor;
};

// Takes the team's tiles of one matmul, and passes over the other team's.
MF_DEVICE void multiplyTiles(const Params& p, Block& block, Record* records, int matmul, int worker,
                             Place& place) {
  const uint32_t lane = computed(laneId()), group = worker % CHUNK_GROUPS;
  const int chunks = chunksOf(p, matmul), stages = p.stages, four = pinned(4 + p.bank / 2);
  const char* codes = pinned(records->laneAt(group, lane));
  const char* scales = pinned(reinterpret_cast<const char*>(&records->scales[group][lane / 4]));
  const Chain start(inputsOf(p, records, matmul) + group, lane);
  auto& [n, cursor] = place;
  for (; block.tile(n).matmul() == matmul; n++) {
    if (n % TEAMS != worker / CHUNK_GROUPS) {
      cursor.stage += (chunks + STAGE - 1) / STAGE;
      if (cursor.stage >= stages) cursor.stage -= stages, cursor.parity ^= 1;
      continue;
    }
    Chain chain = start;
#pragma unroll 1
    for (int left = chunks; left > 0; left -= STAGE, cursor.advance(stages)) {
      const int at = cursor.stage * STAGE * sizeof(Record);
      block.ring.filled[cursor.stage].wait(cursor.parity);
      static_assert(STAGE == 3);
      if (left >= 3) {
        chain.add<3>(codes + at, scales + at, four);
      } else if (left == 2) {
        chain.add<2>(codes + at, scales + at, four);
      } else {
        chain.add<1>(codes + at, scales + at, four);
      }
      // An arrival could overtake the loads, so it depends on the total, which is never UNWRITTEN.
      block.ring.drained[cursor.stage].arriveIf(lane == 0 && !isUnwritten(chain.totals[0]));
    }
    Slot& slot = block.slot(n);
    if (lane % 4 < 2)
      slot.chains[group][lane / 4 + lane % 2 * 8] = lane % 2 ? chain.totals[1] : chain.totals[0];
    slot.summed.arriveWarp();
  }
}

MF_DEVICE void work(const Params& p, Block& block, Record* records, int worker) {
  Place place;
  readRotated(p, inputsOf(p, records, OUT), worker);
#pragma unroll 1
  for (int matmul = OUT; matmul < END; matmul++) {
    if (matmul > OUT) makeInput(p, block, inputsOf(p, records, matmul), matmul, worker);
    block.ready[matmul].arriveWarp();
    block.ready[matmul].wait(0);
    multiplyTiles(p, block, records, matmul, worker, place);
  }
  block.ready[END].arriveWarp();
}

}  // namespace persistent
