// No intrinsics: the compiler maps these to the baseline of its target. vector.h says what each does.

enum { PANEL_PLANES = 4, WIDE_PARTIALS = false };

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats load_halves(const uint16_t* from) {
  const Ints half = {from[0], from[1], from[2], from[3]};
  const Ints magnitude = half & 0x7fff;
  const Ints is_subnormal = magnitude < 0x400;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  const Words sign = (Words)(half & 0x8000) << 16;
  return (Floats)(sign | (Words)((is_subnormal & subnormal) | (~is_subnormal & normal)));
}

typedef const int32_t* Inputs;

INLINE Inputs load_inputs(const int8_t* from) { return (Inputs)from; }

// Two int16 sums in each lane.
typedef int16_t Partial __attribute__((vector_size(4 * LANES)));

INLINE Shorts multiply_pairs(Words codes, Words x) {
  const Shorts w = (Shorts)codes, inputs = (Shorts)x;
  return (Shorts)((Partial)(w & 0xff) * ((Partial)(inputs << 8) >> 8) +
                  (Partial)(w >> 8) * ((Partial)inputs >> 8));
}

INLINE Shorts swap_shorts(Shorts v) { return (Shorts)((Words)v << 16 | (Words)v >> 16); }

INLINE Partial dot(Partial sum, Words codes, Inputs x, int quad) {
  return sum + (Partial)multiply_pairs(codes, (Words)((Ints){0} + x[quad]));
}

INLINE Partial add_quarter(Partial sum, Partial fourfold) { return sum + (fourfold >> 2); }

INLINE Ints widen(Partial sum, int16_t factor) {
  return (((Ints)((Words)sum << 16) >> 16) + ((Ints)sum >> 16)) * (int32_t)factor;
}

INLINE Floats load_bytes(const int8_t* from) {
  return __builtin_convertvector((Ints){from[0], from[1], from[2], from[3]}, Floats);
}

// 9 * v >> 16 is (v + v / 8) >> 13. The sum is halved as it is made, or it would overflow.
INLINE Shorts carry_of_nine(Shorts v) { return ((v & v >> 3) + ((v ^ v >> 3) >> 1)) >> 12; }

// Below 9, 11 * n >> 5 is n / 3.
INLINE void split_digits(Words pairs, Words digits[2]) {
  const Shorts high = (Shorts)pairs * 11 >> 5 & 0x0303;
  digits[0] = (Words)high;
  digits[1] = (Words)((Shorts)pairs - high * 3);
}

INLINE Ints join_shorts(Shorts v, int32_t factor) {
  return ((Ints)((Words)v << 16) >> 16) + ((Ints)v >> 16) * factor;
}
