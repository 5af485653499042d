// AVX-512 F, BW, DQ, VL and VNNI. vector.h says what each operation does.

#include <immintrin.h>

enum { PANEL_PLANES = 8, WIDE_PARTIALS = true };

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_halves(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
}

// A quad is broadcast straight from memory, which takes no arithmetic unit.
typedef const int32_t* Inputs;

INLINE Inputs load_inputs(const int8_t* from) { return (Inputs)from; }

typedef Ints Partial;

// With the intrinsic, gcc copies sums between registers and spills them.
INLINE Partial dot(Partial sum, Words codes, Inputs x, int quad) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(_mm512_set1_epi32(x[quad])));
  return sum;
}

INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

INLINE Shorts multiply_pairs(Words codes, Words x) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
}

INLINE Words signed_powers(Words nibbles) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_setr_epi8(SIGNED_POWERS)), (__m512i)nibbles);
}

INLINE Partial add_quarter(Partial sum, Partial fourfold) { return sum + (fourfold >> 2); }

INLINE Ints widen(Partial sum, int16_t factor) { return sum * (int32_t)factor; }

INLINE Floats load_bytes(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)));
}

INLINE Shorts carry_of_nine(Shorts v) { return (Shorts)_mm512_mulhi_epu16((__m512i)v, _mm512_set1_epi16(9)); }

INLINE void split_digits(Words pairs, Words digits[2]) {
  digits[0] = (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_setr_epi8(HIGH_DIGITS)), (__m512i)pairs);
  digits[1] = (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_setr_epi8(LOW_DIGITS)), (__m512i)pairs);
}

INLINE Shorts swap_shorts(Shorts v) { return (Shorts)_mm512_rol_epi32((__m512i)v, 16); }

INLINE Ints join_shorts(Shorts v, int32_t factor) {
  return (Ints)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi32(factor << 16 | 1));
}
