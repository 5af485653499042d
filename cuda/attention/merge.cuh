// Decode attention's last launch, which adds a row's splits in order.
#pragma once

#include "kind.cuh"

namespace attention {

// What the splits of a row and head count for. Lane l has the weights of splits l and l + 32.
struct SplitWeights {
  static_assert(MAX_SPLITS == 64);
  float weights[2], total;

  // `statisticsOf` gives a split's best score and its total.
  template <typename Terms>
  MF_DEVICE SplitWeights(int splits, Terms statisticsOf) {
    float2 statistics[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      statistics[i] = 32 * i + laneId() < splits ? statisticsOf(32 * i + laneId()) : float2{-INFINITY, 0.0f};
    const float best = maxLanes(fmaxf(statistics[0].x, statistics[1].x));
    weights[0] = exp2f(statistics[0].x - best), weights[1] = exp2f(statistics[1].x - best);
    total = sumLanes(fmaf(weights[0], statistics[0].y, weights[1] * statistics[1].y));
  }
};

MF_DEVICE float2 finished(const AttendParams& p, float2 sums, float total, float2 gates) {
  return {sums.x / total * (p.gated ? sigmoid(gates.x) : 1.0f),
          sums.y / total * (p.gated ? sigmoid(gates.y) : 1.0f)};
}

// A thread takes the four sums that a lane of `attend` stored together. Spare ones repeat others' work.
template <typename K>
__global__ void __launch_bounds__(MERGE_THREADS) merge(AttendParams p) {
  constexpr int HEAD = K::HEAD;
  constexpr int AT_ONCE = 32;
  startNext();
  const int head = blockIdx.x, r = blockIdx.y;
  const RowRecord row = p.rowRecords[r];
  if (row.slot < 0) return leaveIdle();
  const SegmentRecord segment = p.segments[row.segment];
  if (isShort(p, segment)) return leaveIdle();
  const int firstTile = K::visible(p, segment, segment.start).x / KEY_TILE;
  const int splits = min(int(p.splits), K::visible(p, segment, row.index).y / KEY_TILE + 1 - firstTile);
  const float* partials = partialOf<HEAD>(p, r, head, 0);
  const int place = 4 * threadIdx.x % HEAD, dimension = place / 16 * 16 + place % 16 / 2;
  awaitInputs();

  const float2* gates = reinterpret_cast<const float2*>(K::partOf(p, r, 2 * head + 1) + dimension);
  const float2 gate[2] = {p.gated ? gates[0] : float2{}, p.gated ? gates[4] : float2{}};
  float4 parts[AT_ONCE];
  const auto loadParts = [&](int first) {
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      parts[i] =
          first + i < splits ? load4(partials + (first + i) * (HEAD + SPLIT_EXTRA) + place) : splat4(0.0f);
  };
  loadParts(0);
  const auto [weights, total] = SplitWeights(splits, [&](int split) {
    return *reinterpret_cast<const float2*>(partials + split * (HEAD + SPLIT_EXTRA) + HEAD);
  });
  float4 sum = splat4(0.0f);
#pragma unroll 1
  for (int half = 0; half < 2 && half * AT_ONCE < splits; half++) {
    if (half > 0) loadParts(AT_ONCE);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      sum = fma4(parts[i], __shfl_sync(ALL_LANES, half ? weights[1] : weights[0], i), sum);
  }
  float2* out = reinterpret_cast<float2*>(p.out + (size_t(r) * p.heads + head) * HEAD + dimension);
  if (4 * threadIdx.x >= HEAD) return;
  out[0] = finished(p, {sum.x, sum.y}, total, gate[0]);
  out[4] = finished(p, {sum.z, sum.w}, total, gate[1]);
}

}  // namespace attention
