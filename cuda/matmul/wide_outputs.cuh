// How a wide matmul's sums reach its result: through the block of a cluster that owns them, if it has
// clusters, and then the epilogue.
#pragma once

#include "group_sums.cuh"
#include "wide_share.cuh"

namespace matmul_wide {

#if __CUDA_ARCH__ >= 900

// The operands that one block of a cluster stores.
constexpr int OWNED = OPERANDS / CHAIN_PAIRS;

// Where a warp gets every pair's sums for those operands, from the same warp of each block. Rounds take two
// in turn. A warp sends only once it has read the round before, so no sums come before there is room.
struct Inbox {
  float4 sums[CHAIN_PAIRS][OWNED][32];
};
static_assert(2 * WORKERS * sizeof(Inbox) == CLUSTER_INBOX_BYTES);

MF_DEVICE void sendSums(Inbox& inbox, FillBarrier& received, const float (&sums)[OPERANDS][4], int pair) {
  if (laneId() == 0) received.arriveExpecting(sizeof(Inbox));
#pragma unroll
  for (int n = 0; n < OPERANDS; n++)
    received.storeInPeer(n / OWNED, &inbox.sums[pair][n % OWNED][laneId()],
                         {sums[n][0], sums[n][1], sums[n][2], sums[n][3]});
}

// The pairs' sums in order, once they have all come.
MF_DEVICE void addReceived(float (&totals)[OWNED][4], const Inbox& inbox) {
#pragma unroll
  for (int n = 0; n < OWNED; n++) {
    const auto pair = [&](int i) { return inbox.sums[i][n][laneId()]; };
    const float4 total = pair(0) + pair(1) + pair(2) + pair(3);
    totals[n][0] = total.x, totals[n][1] = total.y, totals[n][2] = total.z, totals[n][3] = total.w;
  }
}

// A lane's outputs in COUNT operands of a tile, in the order in which `addScaled` keeps their totals.
template <Form FORM, int COUNT>
struct Outputs {
  static constexpr int EACH = FORM == PAIRS ? 1 : 2;  // A lane's rows in an operand.
  const WideMatmulParams& p;
  int width, mine, rows[2];
  size_t first;
  float residuals[COUNT][4] = {};

  MF_DEVICE Outputs(const WideMatmulParams& p, int tile, int firstOperand)
      : p(p), width(p.gateUp ? p.outputs / 2 : p.outputs), mine(EACH * (4 * firstOperand + laneId() % 4)) {
    const int output = (p.gateUp ? 8 : TILE_ROWS) * tile + laneId() / 4;
    const int firstRow = blockIdx.y * 4 * EACH * OPERANDS + mine;
    rows[0] = output < width ? int(p.rows) - firstRow : 0;
    rows[1] = output + 8 < width ? int(p.rows) - firstRow : 0;
    first = size_t(firstRow) * width + output;
    if (p.gateUp || !p.hasResidual) return;
    const float* residual = pinnedGlobal(p.residual + first);
    each([&](int n, int i, int row, size_t at) {
      residuals[n][i] = row < rows[0] ? residual[at] : 0.0f;
      residuals[n][2 + i] = row < rows[1] ? residual[at + 8] : 0.0f;
    });
  }

  template <typename Visit>
  MF_DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < EACH * COUNT; i++) {
      const int row = 4 * EACH * (i / EACH) + i % EACH;
      visit(i / EACH, i % EACH, row, size_t(row) * uint32_t(width));
    }
  }

  MF_DEVICE void store(float (&totals)[COUNT][4], const float* factors) const {
    each([&](int n, int i, int row, size_t) {
      totals[n][i] *= factors[mine + row], totals[n][2 + i] *= factors[mine + row];
    });
    float* out = pinnedGlobal(p.out + first);
    if (p.gateUp) {
      return each([&](int n, int i, int row, size_t at) {
        const float gated = silu(totals[n][i]) * totals[n][2 + i];
        if (row < rows[0]) out[at] = gated;
      });
    }
    each([&](int n, int i, int row, size_t at) {
      if (row < rows[0]) out[at] = totals[n][i] + residuals[n][i];
      if (row < rows[1]) out[at + 8] = totals[n][2 + i] + residuals[n][2 + i];
    });
  }
};

#endif

}  // namespace matmul_wide
