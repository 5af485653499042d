// AVX-512 F, BW, DQ, VL and VNNI. vector.h says what each operation does.

#include <immintrin.h>

enum { PANEL_PLANES = 8 };

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_halves(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
}

// A quad is broadcast straight from memory, which takes no arithmetic unit.
typedef const int32_t* Inputs;

INLINE Inputs load_inputs(const int8_t* from) { return (Inputs)from; }

typedef Ints Partial;

INLINE Partial dot(Partial sum, Words codes, Inputs x, int quad) {
  return (Partial)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, _mm512_set1_epi32(x[quad]));
}

INLINE Partial add_quarter(Partial sum, Partial fourfold) { return sum + (fourfold >> 2); }

INLINE Ints widen(Partial sum, int16_t factor) { return sum * (int32_t)factor; }
