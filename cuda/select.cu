// pick_rows and top_k.
//
// Work    top_k turns each entry into a 64-bit key that orders as the op does, so no two are equal. A block
//         finds the k largest keys of a slice by k searches, and one block per row does the same for those.
// Bound   Latency.

#include "common.cuh"

namespace selection {

using Key = unsigned long long;
constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) pickRows(PickRowsParams p) {
  startNext();
  awaitInputs();
  const float* from = p.x + size_t(p.picks[blockIdx.x]) * p.width;
  for (int i = threadIdx.x; i < p.width; i += THREADS) p.out[size_t(blockIdx.x) * p.width + i] = from[i];
}

// Above 0, which stands for no entry.
MF_DEVICE Key keyOf(float value, uint32_t column) {
  const uint32_t bits = __float_as_uint(value) == 0x80000000u ? 0 : __float_as_uint(value);
  const uint32_t rank = isnan(value) ? 0xffffffffu : bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key(rank) << 32 | (0xfffffffeu - column);
}

MF_DEVICE uint32_t columnOf(Key key) { return 0xfffffffeu - uint32_t(key); }

// Calls emit(rank, key) in one thread for each of the k largest of keyAt(begin) … keyAt(end - 1).
template <typename KeyAt, typename Emit>
MF_DEVICE void findLargest(int begin, int end, int k, KeyAt keyAt, Emit emit) {
  __shared__ Key leaders[2][THREADS / 32];
  Key ceiling = ~0ull;
  for (int rank = 0; rank < k; rank++) {
    Key best = 0;
#pragma unroll 8
    for (int i = begin + threadIdx.x; i < end; i += THREADS) {
      const Key key = keyAt(i);
      if (key < ceiling) best = max(best, key);
    }
#pragma unroll
    for (int step = 16; step > 0; step /= 2) best = max(best, __shfl_xor_sync(ALL_LANES, best, step));
    if (laneId() == 0) leaders[rank % 2][threadIdx.x / 32] = best;
    __syncthreads();
    for (const Key leader : leaders[rank % 2]) best = max(best, leader);
    if (threadIdx.x == rank) emit(rank, best);
    ceiling = best;
  }
}

__global__ void __launch_bounds__(THREADS) topKSlices(TopKParams p) {
  startNext();
  awaitInputs();
  const float* x = p.x + size_t(blockIdx.y) * p.width;
  Key* out = static_cast<Key*>(p.partials) + (size_t(blockIdx.y) * p.slices + blockIdx.x) * p.k;
  const int length = (p.width + p.slices - 1) / p.slices, begin = blockIdx.x * length;
  findLargest(
      begin, min(begin + length, int(p.width)), p.k, [&](int i) { return keyOf(x[i], i); },
      [&](int rank, Key key) { out[rank] = key; });
}

__global__ void __launch_bounds__(THREADS) topKMerge(TopKParams p) {
  startNext();
  awaitInputs();
  const Key* keys = static_cast<const Key*>(p.partials) + size_t(blockIdx.x) * p.slices * p.k;
  uint2* out = reinterpret_cast<uint2*>(p.out) + size_t(blockIdx.x) * p.k;
  findLargest(
      0, p.slices * p.k, p.k, [&](int i) { return keys[i]; },
      [&](int rank, Key key) {
        out[rank] = {columnOf(key), __float_as_uint(p.x[size_t(blockIdx.x) * p.width + columnOf(key)])};
      });
}

MF_KERNEL("pick_rows", pickRows);
MF_KERNEL("top_k_slices", topKSlices);
MF_KERNEL("top_k_merge", topKMerge);

}  // namespace selection
