// probe: reads a buffer once, to measure the bandwidth that decoding is compared with.

#include "common.cuh"

namespace probe {

__global__ void kernel(ProbeParams p) {
  awaitInputs();
  const uint4* data = reinterpret_cast<const uint4*>(p.data);
  const size_t count = size_t(p.kibibytes) * 1024 / sizeof(uint4);
  uint32_t mix = 0;
#pragma unroll 8
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const uint4 words = __ldcs(data + i);
    mix += words.x ^ words.y ^ words.z ^ words.w;
  }
  // Rarely true, but the compiler cannot know that, and so keeps the loads.
  if (mix == 1) *p.sink = mix;
}

MF_KERNEL("probe", kernel);

}  // namespace probe
