// How blocks of persistent.cu hand each other results: through global memory that is polled, with no flag or
// barrier.
#pragma once

#include "../layout.cuh"

namespace persistent {

using Params = PersistentParams;

// The launch's matmuls, in order. END follows the last.
enum Matmul { OUT, GATE_UP, DOWN, NEXT_IN, END };

MF_DEVICE bool isNormed(int matmul) { return matmul % 2; }

// No arithmetic gives this NaN, so a word that differs from it has been published.
constexpr uint32_t UNWRITTEN = 0xffffffff;

MF_DEVICE bool isUnwritten(float value) { return __float_as_uint(value) == UNWRITTEN; }

// A program has two of these. A launch uses one, and clears the other for the next launch.
struct Bank {
  float* words;
  uint32_t hidden;

  MF_DEVICE Bank(const Params& p, int bank) : words(p.banks + bank * p.bankWords), hidden(p.hidden) {}

  // One less than the tiles that have been claimed.
  MF_DEVICE uint32_t* claims() const { return reinterpret_cast<uint32_t*>(words); }

  // The residual stream before a normed matmul.
  MF_DEVICE float* stream(int matmul) const {
    return words + PERSISTENT_HEADER + (matmul == NEXT_IN) * hidden;
  }

  // A matmul's input times its signs and gain, after the Hadamard transform's first three stages.
  MF_DEVICE float* input(int matmul) const {
    return words + PERSISTENT_HEADER + (matmul == GATE_UP ? 2 : matmul == NEXT_IN ? 3 : 4) * hidden;
  }

  // Where an entry lies in an `input`. A lane reads four that are 32 apart, which saves it shuffles.
  MF_DEVICE static uint32_t placeOf(uint32_t at) { return at / GROUP * GROUP + at % 32 * 4 + at / 32 % 4; }
};

// One warp of each block calls this. The next launch claims tiles before it waits for this one, so it must
// not start until the count is cleared.
MF_DEVICE void clearAndStartNext(const Params& p, int bank) {
  uint4* words = reinterpret_cast<uint4*>(Bank(p, bank).words);
#pragma unroll 1
  for (uint32_t i = blockIdx.x * 32 + laneId(); i < p.bankWords / 4; i += gridDim.x * 32)
    words[i] = {UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN};
  if (blockIdx.x == 0) __threadfence();
  __syncwarp();
  startNext();
}

MF_DEVICE void publish(float* to, float value) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

MF_DEVICE float poll(const float* from) {
  float v;
  do asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(v) : "l"(from) : "memory");
  while (isUnwritten(v));
  return v;
}

// A lane's four entries of each of COUNT groups. The whole warp calls it.
template <int COUNT>
MF_DEVICE void poll(float4 (&v)[COUNT], const float* from) {
  from = pinnedGlobal(from);
  const auto read = [&](int i) {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v[i].x), "=f"(v[i].y), "=f"(v[i].z), "=f"(v[i].w)
                 : "l"(from + i * GROUP)
                 : "memory");
  };
  const auto lacks = [&](int i) {
    const uint4 words = reinterpret_cast<const uint4&>(v[i]);
    return max(max(words.x, words.y), max(words.z, words.w)) == UNWRITTEN;
  };
#pragma unroll
  for (int i = 0; i < COUNT; i++) read(i);
  for (;;) {
    uint32_t lacking = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) lacking |= lacks(i) << i;
    if (!__any_sync(ALL_LANES, lacking)) return;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (lacking >> i & 1) read(i);
    }
  }
}

}  // namespace persistent
