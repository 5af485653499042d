// copy_rows and top_k.
//
// Work    top_k: a block holds a slice's keys in registers and finds the k largest (ranking.cuh). One block
//         per row then does the same for those.
// Bound   Latency.

#include "ranking.cuh"

namespace selection {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) copyRows(CopyRowsParams p) {
  startNext();
  awaitInputs();
  const int row = blockIdx.y, from = p.fromIndexed ? p.fromIndices[row] : row,
            to = p.toIndexed ? p.toIndices[row] : row;
  if (from < 0 || to < 0) return;
  const int first = blockIdx.x * COPY_WORDS + threadIdx.x;
  uint32_t words[COPY_WORDS / THREADS];
#pragma unroll
  for (int i = 0; i < COPY_WORDS / THREADS; i++) {
    if (first + i * THREADS < p.width)
      words[i] = p.from[size_t(from) * p.fromStride + p.fromColumn + first + i * THREADS];
  }
#pragma unroll
  for (int i = 0; i < COPY_WORDS / THREADS; i++) {
    if (first + i * THREADS < p.width)
      p.to[size_t(to) * p.toStride + p.toColumn + first + i * THREADS] = words[i];
  }
}

__global__ void __launch_bounds__(THREADS) topKSlices(TopKParams p) {
  startNext();
  awaitInputs();
  const float* x = p.x + size_t(blockIdx.y) * p.width;
  const int begin = blockIdx.x * TOP_K_SLICE;
  const Key key = findLargest<THREADS>(begin, min(begin + TOP_K_SLICE, int(p.width)), p.k,
                                       [&](int i) { return keyOf(x[i], i); });
  if (threadIdx.x < p.k)
    static_cast<Key*>(p.partials)[(size_t(blockIdx.y) * p.slices + blockIdx.x) * p.k + threadIdx.x] = key;
}

__global__ void __launch_bounds__(THREADS) topKMerge(TopKParams p) {
  startNext();
  awaitInputs();
  const Key* keys = static_cast<const Key*>(p.partials) + size_t(blockIdx.x) * p.slices * p.k;
  const uint32_t column =
      columnOf(findLargest<THREADS>(0, p.slices * p.k, p.k, [&](int i) { return keys[i]; }));
  if (threadIdx.x >= p.k) return;
  reinterpret_cast<uint2*>(p.out)[blockIdx.x * p.k + threadIdx.x] = {
      column, __float_as_uint(p.x[size_t(blockIdx.x) * p.width + column])};
}

MF_KERNEL("copy_rows", copyRows);
MF_KERNEL("top_k_slices", topKSlices);
MF_KERNEL("top_k_merge", topKMerge);

}  // namespace selection
