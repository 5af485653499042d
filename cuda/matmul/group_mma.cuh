// Hopper's warp-group matmuls beyond the one in mma.cuh. Operands in shared memory are rows of 128 bytes with
// the 128-byte swizzle, from a multiple of 1,024.
#pragma once

#include "../mma.cuh"

#if __CUDA_ARCH__ >= 900

#define MF_OPERANDS_64 MF_FIRST_32 "," MF_SECOND_32
#define MF_OPERANDS_128                                                                                \
  MF_OPERANDS_64                                                                                       \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%" \
  "88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%" \
  "110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define MF_SUMS_8(c, i) \
  c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define MF_SUMS_32(c, i) MF_SUMS_8(c, i), MF_SUMS_8(c, i + 8), MF_SUMS_8(c, i + 16), MF_SUMS_8(c, i + 24)
#define MF_SUMS_64(c, i) MF_SUMS_32(c, i), MF_SUMS_32(c, i + 32)

// `slabBytes` matters only to a transposed operand, whose rows are cut into slabs of 128 bytes that far
// apart.
MF_DEVICE uint64_t describeOperand(uint32_t address, uint32_t slabBytes = 16) {
  return 1ull << 62 | uint64_t(1024 >> 4) << 32 | slabBytes >> 4 << 16 | (address & 0x3ffff) >> 4;
}

// Starts d += a b, for signed bytes a [64, 32] in registers, and b as N rows.
template <int N>
MF_DEVICE void startGroupMma(int (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {
#define MF_BYTES(SHAPE, SUMS, REST, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".s32.s8.s8 {" SUMS "}, " REST ", 1;" \
               : __VA_ARGS__                                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (N == 64) {
    MF_BYTES("m64n64k32", MF_FIRST_32, "{%32,%33,%34,%35}, %36", MF_SUMS_32("+r", 0));
  } else if constexpr (N == 128) {
    MF_BYTES("m64n128k32", MF_OPERANDS_64, "{%64,%65,%66,%67}, %68", MF_SUMS_64("+r", 0));
  } else {
    static_assert(N == 256);
    MF_BYTES("m64n256k32", MF_OPERANDS_128, "{%128,%129,%130,%131}, %132", MF_SUMS_64("+r", 0),
             MF_SUMS_64("+r", 64));
  }
#undef MF_BYTES
}

// Starts d = a b, or d += a b if ADD, for F16 a as 64 rows and b as 64 rows, 16 entries of each.
template <bool ADD>
MF_DEVICE void startSharedMma(float (&d)[32], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" MF_FIRST_32
               "}, %32, %33, %34, 1, 1, 0, 0;"
               : MF_SUMS_32("+f", 0)
               : "l"(a), "l"(b), "n"(int(ADD)));
}

// Starts d += a b, for F16 a as 64 rows and b as 144 rows, 16 entries of each.
MF_DEVICE void startSharedMma(float (&d)[72], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n144k16.f32.f16.f16 {" MF_OPERANDS_64
               ",%64,%65,%66,%67,%68,%69,%70,%71}, %72, %73, 1, 1, 1, 0, 0;"
               : MF_SUMS_64("+f", 0), MF_SUMS_8("+f", 64)
               : "l"(a), "l"(b));
}

// Starts d += a b, for F16 a [64, 16] in registers, and b as 16 rows of 256 entries.
MF_DEVICE void startTransposedMma(float (&d)[128], const uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" MF_OPERANDS_128
               "}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1;"
               : MF_SUMS_64("+f", 0), MF_SUMS_64("+f", 64)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

MF_DEVICE void closeGroupMmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving arithmetic on these registers past this point.
template <int COUNT>
MF_DEVICE void holdRegisters(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <typename Word, int COUNT>
MF_DEVICE void holdRegisters(Word (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(d[i])::"memory");
}

// Returns once no more than the latest PENDING groups are under way. `d` is what the others wrote.
template <int PENDING, typename Sums>
MF_DEVICE void awaitGroupMmas(Sums& d) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  holdRegisters(d);
}

// d = a b, for signed bytes a [64, 128] in registers, and b as 2 COUNT rows.
template <int COUNT>
MF_DEVICE void multiplyGroup(int (&d)[COUNT], const uint32_t (&a)[4][4], uint64_t b) {
  static_assert(COUNT == 12 || COUNT == 16 || COUNT == 32);
#define MF_TWELVE(c) MF_SUMS_8(c, 0), c(d[8]), c(d[9]), c(d[10]), c(d[11])
#define MF_STEP(k, c)                                                                                \
  if constexpr (COUNT == 12) {                                                                       \
    asm volatile(                                                                                    \
        "wgmma.mma_async.sync.aligned.m64n24k32.s32.s8.s8 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11}, " \
        "{%12,%13,%14,%15}, %16, %17;"                                                               \
        : MF_TWELVE(c)                                                                               \
        : MF_OPERANDS(k));                                                                           \
  } else if constexpr (COUNT == 32) {                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" MF_FIRST_32                    \
                 "}, {%32,%33,%34,%35}, %36, %37;"                                                   \
                 : MF_SUMS_32(c, 0)                                                                  \
                 : MF_OPERANDS(k));                                                                  \
  } else {                                                                                           \
    asm volatile(                                                                                    \
        "wgmma.mma_async.sync.aligned.m64n32k32.s32.s8.s8 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,"   \
        "%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, %21;"                                             \
        : MF_SUMS_8(c, 0), MF_SUMS_8(c, 8)                                                           \
        : MF_OPERANDS(k));                                                                           \
  }
#define MF_OPERANDS(k) "r"(a[k][0]), "r"(a[k][1]), "r"(a[k][2]), "r"(a[k][3]), "l"(b + 2 * k), "n"(int(k > 0))
  beginGroupMmas();
  MF_STEP(0, "=r");
  MF_STEP(1, "+r");
  MF_STEP(2, "+r");
  MF_STEP(3, "+r");
  closeGroupMmas();
  awaitGroupMmas<0>(d);
#undef MF_OPERANDS
#undef MF_STEP
#undef MF_TWELVE
}

#endif
