// The AMX matmul and the kernels around it, on the portable vector layer, with AMX as Intel's manual defines
// it.

#define VARIANT_portable
#define MLXFAST_CPU_AMX_H

#include <assert.h>

#include "../../cpu/vector.h"

enum { REGISTER_ROWS = 16, INPUT_BYTES = 64 };

static _Thread_local int8_t registers[8][REGISTER_ROWS][INPUT_BYTES];
static _Thread_local bool configured;

static void amx_begin(void) { configured = true; }
static void amx_end(void) { configured = false; }

// A row of weights or sums is as long as this variant's vector. Registers 4 and 5 hold inputs.
static size_t row_bytes(int number) { return number == 4 || number == 5 ? INPUT_BYTES : sizeof(Words); }

static void load_rows(int to, const void* from, size_t stride) {
  for (size_t i = 0; i < REGISTER_ROWS; i++)
    memcpy(registers[to][i], (const char*)from + i * stride, row_bytes(to));
}

static void store_rows(void* to, size_t stride, int from) {
  for (size_t i = 0; i < REGISTER_ROWS; i++)
    memcpy((char*)to + i * stride, registers[from][i], row_bytes(from));
}

static void dot_rows(int sums, int x, int w) {
  assert(configured);
  for (size_t row = 0; row < REGISTER_ROWS; row++) {
    for (size_t lane = 0; lane < LANES; lane++) {
      int32_t sum = 0;
      for (size_t i = 0; i < INPUT_BYTES; i++)
        sum += registers[x][row][i] * registers[w][i / 4][4 * lane + i % 4];
      ((int32_t*)registers[sums][row])[lane] += sum;
    }
  }
}

#define AMX_ZERO(to) memset(registers[to], 0, sizeof *registers)
#define AMX_LOAD load_rows
#define AMX_STORE store_rows
#define AMX_DOT dot_rows

#include "../../cpu/matmul/matmul_amx.c"
#include "../../cpu/matmul/matmul_decode.c"
#include "../../cpu/matmul/repack.c"
#include "../../cpu/rotate.c"

#define KERNEL(name, Params) {#name, sizeof(Params), name}

const Kernel kernels_portable[] = {
    KERNEL(repack, RepackParams),
    KERNEL(repack_trits, RepackParams),
    KERNEL(rotate_fast, RotateParams),
    KERNEL(rotate_exact, RotateParams),
    KERNEL(matmul_decode_fast, MatmulParams),
    KERNEL(matmul_decode_exact, MatmulParams),
    KERNEL(matmul_decode_fast_trits, MatmulParams),
    KERNEL(matmul_decode_exact_trits, MatmulParams),
    KERNEL(matmul_prefill_amx_fast, MatmulParams),
    KERNEL(matmul_prefill_amx_exact, MatmulParams),
    KERNEL(matmul_prefill_amx_fast_trits, MatmulParams),
    KERNEL(matmul_prefill_amx_exact_trits, MatmulParams),
    {NULL, 0, NULL},
};

const Kernel kernels_avx512vnni[1], kernels_avx2[1], kernels_neon[1];
