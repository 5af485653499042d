// Intel's AMX: eight registers of 16 rows, each row as long as a vector. Their numbers are literals. The
// compilers' intrinsics do not all say that they read memory, and need a newer compiler than assembly does.

#ifndef MLXFAST_CPU_AMX_H
#define MLXFAST_CPU_AMX_H

#include "../vector.h"

#define AMX_ZERO(to) __asm__ volatile("tilezero %%tmm" #to::)
#define AMX_MOVE(text, memory, stride) __asm__ volatile(text::"r"(memory), "r"((size_t)(stride)) : "memory")
#define AMX_LOAD(to, from, stride) AMX_MOVE("tileloadd (%0,%1,1), %%tmm" #to, from, stride)
#define AMX_STORE(to, stride, from) AMX_MOVE("tilestored %%tmm" #from ", (%0,%1,1)", to, stride)
// sums[i][lane] += the dot product of quad q of x[i] with the lane's four bytes of w[q], for each q. All are
// signed.
#define AMX_DOT(sums, x, w) __asm__ volatile("tdpbssd %%tmm" #w ", %%tmm" #x ", %%tmm" #sums::)

INLINE void amx_begin(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {
      .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

// Spares the system from saving 8 KB at each switch of threads.
INLINE void amx_end(void) { __asm__ volatile("tilerelease"); }

#endif
