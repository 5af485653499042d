// Tensor-core instructions. In every fragment, lane = 4 * g + t holds parts of rows g and g + 8.
#pragma once

#include "common.cuh"

// d += a b, for signed bytes a [16, 32] and b [32, 8].
MF_DEVICE void mmaBytes(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for unsigned bytes a.
MF_DEVICE void mmaUnsigned(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d[0..3] += a b, for F16 a [16, 16] and b [16, 8].
MF_DEVICE void mmaHalves(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for BF16.
MF_DEVICE void mmaBrains(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d += a b, for a [16, 8] and b [8, 8] in F32, of which only 11 leading bits count.
MF_DEVICE void mmaFloats(float4& d, const uint32_t (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Four 8 x 8 F16 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE = false>
MF_DEVICE uint4 loadMatrices(uint32_t address) {
  uint4 m;
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

#if __CUDA_ARCH__ >= 900

#define MF_EIGHT(i)                                                                           \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define MF_FIRST_32                                                                                         \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%" \
  "28,%29,%30,%31"
#define MF_SECOND_32                                                                                         \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57," \
  "%58,%59,%60,%61,%62,%63"

// Starts d += a b for a warp group: F16 a [64, 16] in registers, and b [16, N] in shared memory as N rows of
// 128 bytes with the 128-byte swizzle.
template <int N>
MF_DEVICE void startGroupMma(float (&d)[N / 2], const uint32_t (&a)[4], uint32_t address) {
  const uint64_t b = 1ull << 62 | uint64_t(1024 >> 4) << 32 | 1u << 16 | (address & 0x3ffff) >> 4;
  if constexpr (N == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" MF_FIRST_32
                 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                 : MF_EIGHT(0), MF_EIGHT(8), MF_EIGHT(16), MF_EIGHT(24)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else if constexpr (N == 88) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n88k16.f32.f16.f16 {" MF_FIRST_32
                 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43}, {%44,%45,%46,%47}, %48, 1, 1, 1, 0;"
                 : MF_EIGHT(0), MF_EIGHT(8), MF_EIGHT(16), MF_EIGHT(24), MF_EIGHT(32), "+f"(d[40]),
                   "+f"(d[41]), "+f"(d[42]), "+f"(d[43])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    static_assert(N == 128);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" MF_FIRST_32 "," MF_SECOND_32
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
                 : MF_EIGHT(0), MF_EIGHT(8), MF_EIGHT(16), MF_EIGHT(24), MF_EIGHT(32), MF_EIGHT(40),
                   MF_EIGHT(48), MF_EIGHT(56)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

MF_DEVICE void beginGroupMmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int COUNT>
MF_DEVICE void finishGroupMmas(float (&d)[COUNT]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#endif
