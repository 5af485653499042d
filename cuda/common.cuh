// What every kernel uses: its name in the host's table, launch overlap, and warp arithmetic.
#pragma once

#include <cuda_fp16.h>

#include "params.h"

bool registerKernel(const char* name, const void* function);
// Has a device's facts say how many clusters of this kernel run at once.
bool countClustersOf(const void* function, unsigned blocks, unsigned threads);

#define MF_JOIN_(a, b) a##b
#define MF_JOIN(a, b) MF_JOIN_(a, b)
#define MF_KERNEL(name, ...) \
  static const bool MF_JOIN(registered, __COUNTER__) = registerKernel(name, (const void*)__VA_ARGS__)

#define MF_DEVICE __device__ __forceinline__

constexpr unsigned ALL_LANES = 0xffffffffu;

// On Hopper a kernel starts while earlier ones still run. Each calls startNext() first. Until it has called
// awaitInputs() it writes nothing to global memory, and reads only what no launch of the program writes
// before it: weights, the step, and state left by earlier passes. persistent/bank.cuh has the one exception.
MF_DEVICE void startNext() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

MF_DEVICE void awaitInputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a block with nothing to do. The next launch waits for this one alone, so one block must outlast the
// launch before even if all are idle.
MF_DEVICE void leaveIdle() {
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) awaitInputs();
}

MF_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

MF_DEVICE int laneId() { return threadIdx.x % 32; }

// Through a shuffle, so that the compiler knows the whole warp agrees on it.
MF_DEVICE int warpId() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// The sum over each aligned run of LANES lanes, in all of them.
template <int LANES = 32>
MF_DEVICE float sumLanes(float value) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The same for several values, with their shuffles in flight together.
template <int LANES, int COUNT>
MF_DEVICE void sumEachOverLanes(float (&values)[COUNT]) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] += __shfl_xor_sync(ALL_LANES, values[i], step);
  }
}

template <int LANES = 32>
MF_DEVICE float maxLanes(float value) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// The library is built without contraction, so a result never depends on how a call was inlined or
// unrolled. Every fused multiply-add is written out.
MF_DEVICE float4 load4(const float* from) { return *reinterpret_cast<const float4*>(from); }
MF_DEVICE void store4(float* to, float4 v) { *reinterpret_cast<float4*>(to) = v; }
MF_DEVICE float4 splat4(float s) { return {s, s, s, s}; }
MF_DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
MF_DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
MF_DEVICE float4 operator*(float4 a, float s) { return a * splat4(s); }

MF_DEVICE float4 fma4(float4 a, float s, float4 c) {
  return {fmaf(a.x, s, c.x), fmaf(a.y, s, c.y), fmaf(a.z, s, c.z), fmaf(a.w, s, c.w)};
}

MF_DEVICE float dot4(float4 a, float4 b, float sum = 0.0f) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// 1.5 x 2^23. Added to a small number, it leaves that number rounded in the low byte.
constexpr float ROUNDER = 12582912.0f;

MF_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
MF_DEVICE float silu(float x) { return x * sigmoid(x); }
MF_DEVICE float4 silu(float4 v) { return {silu(v.x), silu(v.y), silu(v.z), silu(v.w)}; }

// Two F16 values in a word, the first in the low half. Too large a value saturates.
MF_DEVICE uint32_t packHalves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

MF_DEVICE half2 asHalves(uint32_t word) { return *reinterpret_cast<half2*>(&word); }
MF_DEVICE uint32_t asWord(half2 pair) { return *reinterpret_cast<uint32_t*>(&pair); }
MF_DEVICE uint32_t sharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

MF_DEVICE uint32_t dynamicSharedBytes() {
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

// The same value, which the compiler must now keep in a register and not fetch again from the arguments.
MF_DEVICE int pinned(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// The same value, worked out by here. Otherwise the assembler may put that off until the value is used.
MF_DEVICE uint32_t computed(uint32_t value) { return __shfl_sync(ALL_LANES, value, laneId()); }

// The same pointer into global memory, from which the compiler must now count, and not from the arguments.
template <typename T>
MF_DEVICE T* pinnedGlobal(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// The same pointer into shared memory, which the compiler must now keep in a register. Otherwise it works
// the address out again in every turn of a loop, from special registers that are slow to read.
template <typename T>
MF_DEVICE T* pinned(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(computed(sharedAddress(pointer))));
}
