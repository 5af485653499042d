// Vectors of the variant's own width. Arithmetic uses the compiler's vector operators, and a file of isa/
// adds the few operations that have none:
//
//   mul_add(a, b, c)             a * b + c. The build forbids contraction, so nothing else is fused.
//   load_halves(p)               LANES F16 values as F32.
//   Inputs, load_inputs(p)       Sixteen int8 activations: four quads.
//   Partial                      An integer sum for each lane, in whatever form is cheapest.
//   dot(sum, codes, x, quad)     Adds each lane's four bytes times one quad of x. A sum has room for 32 steps
//                                with bytes up to 3, or 8 steps with bytes up to 12.
//   add_quarter(sum, fourfold)   sum + fourfold / 4.
//   widen(sum, factor)           factor * sum, as int32.
//   load_bytes(p)                LANES int8 values as F32.
//   carry_of_nine(v)             9 * v >> 16, in each 16-bit lane.
//   split_digits(pairs, digits)  Each byte, which is below 9, as its two base-3 digits, the higher first.
//   WIDE_PARTIALS                Whether a Partial is one int32 in each lane.
//   PANEL_PLANES                 Activation planes whose sums for one tile fit in registers.
//
// The x86 variants also have:
//
//   dot_shorts(sum, a, b)        Adds the dot product of each lane's two int16 values.
//   multiply_pairs(codes, x)     In each 16-bit lane, its two codes times its two int8 values, summed.
//   signed_powers(nibbles)       Each byte, which is below 16, as its entry of SIGNED_POWERS.
//
// All but NEON have multiply_pairs, and these, for matmul_tables.c:
//
//   swap_shorts(v)               Exchanges the halves of each 32-bit lane.
//   join_shorts(v, factor)       low + factor * high, for the signed halves of each 32-bit lane.

#ifndef MLXFAST_CPU_VECTOR_H
#define MLXFAST_CPU_VECTOR_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "kernel.h"
#include "params.h"

#if defined(VARIANT_avx512vnni)
#define LANES 16
#define EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(VARIANT_avx2)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

// For functions whose constant arguments and loop counts decide what stays in registers.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("nounroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

#define HIGH_DIGITS 0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0
#define LOW_DIGITS 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0
#define SIGNED_POWERS 0, 1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64

#if defined(VARIANT_avx512vnni)
#include "isa/avx512vnni.h"
#elif defined(VARIANT_avx2)
#include "isa/avx2.h"
#elif defined(VARIANT_neon)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

enum { CACHE_LINE = 64 };

#if defined(VARIANT_avx512vnni) || defined(__aarch64__)
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif

// Stops the compiler from loading `v` again for each use.
INLINE Floats in_register(Floats v) {
#ifdef __x86_64__
  __asm__("" : "+v"(v));
#endif
  return v;
}

// Stops the compiler from starting later work before `v` is done, in a loop that has no register to spare.
INLINE Floats in_order(Floats v) {
#ifdef __x86_64__
  __asm__ volatile("" : "+v"(v));
#endif
  return v;
}

// Stops the compiler from regrouping a sum, or from turning a multiplication into shifts.
INLINE Shorts pinned(Shorts v) { return (Shorts)in_register((Floats)v); }

// These two keep an unrolled loop in the order of its source, where compilers would load early and spill.
INLINE Words loaded_here(const Words* from) {
  Words v = *from;
#ifdef __x86_64__
  __asm__ volatile("" : "+v"(v) : : "memory");
#endif
  return v;
}

INLINE Partial summed_here(Partial sum) {
#ifdef __x86_64__
  __asm__ volatile("" : "+v"(sum));
#endif
  return sum;
}

INLINE Floats load(const float* from) {
  Floats v;
  memcpy(&v, from, sizeof v);
  return v;
}

INLINE Floats load_bf16(const uint16_t* from) {
#if defined(VARIANT_avx2)
  // gcc would widen each half of the vector by itself.
  return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)) << 16);
#else
  uint16_t __attribute__((vector_size(2 * LANES))) halves;
  memcpy(&halves, from, sizeof halves);
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}

INLINE void store(float* to, Floats v) { memcpy(to, &v, sizeof v); }

INLINE Floats splat(float x) { return x - (Floats){0}; }

// Asks for `bytes` that lie `ahead` of `from` to be brought into the second-level cache. They need not exist.
INLINE void prefetch(const void* from, size_t ahead, size_t bytes) {
  UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE) {
    __builtin_prefetch((const void*)((uintptr_t)from + ahead + at), 0, 2);
  }
}

// The same into the first-level cache, for what is read within a microsecond or two.
INLINE void prefetch_near(const void* from, size_t ahead, size_t bytes) {
  UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE) {
    __builtin_prefetch((const void*)((uintptr_t)from + ahead + at), 0, 3);
  }
}

#define LANE_ITSELF(i) (i)
#define LANE_INDEX ((Ints){EACH_LANE(LANE_ITSELF)})

// Lane i takes the value of lane i ^ span.
INLINE Floats swap_lanes(Floats v, int span) {
#ifdef __clang__
#define LANE_PARTNER(i) v[(i) ^ span]
  return (Floats){EACH_LANE(LANE_PARTNER)};
#else
  return __builtin_shuffle(v, LANE_INDEX ^ span);
#endif
}

// Lane i takes lane index[i] of a and b laid end to end. The indices must be constants.
INLINE Floats pick_lanes(Floats a, Floats b, Ints index) {
#ifdef __clang__
#define LANE_PICKED(i) (index[i] < LANES ? a : b)[index[i] % LANES]
  return (Floats){EACH_LANE(LANE_PICKED)};
#else
  return __builtin_shuffle(a, b, index);
#endif
}

// One step of a transposition: a's lanes that have the bit `span` change places with b's that lack it.
INLINE void exchange_lanes(Floats* a, Floats* b, int span) {
  const Ints lower = LANE_INDEX + (((LANE_INDEX & span) != 0) & (LANES - span));
  const Floats first = pick_lanes(*a, *b, lower);
  *b = pick_lanes(*a, *b, lower + span);
  *a = first;
}

INLINE void transpose(Floats v[LANES]) {
  UNROLL for (int span = LANES / 2; span > 0; span /= 2) {
    UNROLL for (int i = 0; i < LANES; i++) {
      if (!(i & span)) exchange_lanes(v + i, v + i + span, span);
    }
  }
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// Gives `a` if either is a NaN.
INLINE Floats higher(Floats a, Floats b) {
#if defined(VARIANT_avx2)
  // gcc would compare and blend.
  return _mm256_max_ps(b, a);
#else
  return choose(b > a, b, a);
#endif
}

INLINE float sum_lanes(Floats v) {
  UNROLL for (int span = LANES / 2; span > 0; span /= 2) v += swap_lanes(v, span);
  return v[0];
}

// Lane i is sum_lanes(each[i]), to the bit, for under half the instructions.
INLINE Floats sum_lanes_of_each(const Floats each[LANES]) {
  Floats v[LANES];
  UNROLL for (int i = 0; i < LANES; i++) v[i] = each[i];
  UNROLL for (int span = LANES / 2; span > 0; span /= 2) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      if (i >= span) continue;
      exchange_lanes(v + i, v + i + span, span);
      v[i] += v[i + span];
    }
  }
  return v[0];
}

#endif
