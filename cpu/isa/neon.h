// NEON with the dot product extension. vector.h says what each operation does.

#include <arm_neon.h>

enum { PANEL_PLANES = 8, WIDE_PARTIALS = true };

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Floats load_halves(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

typedef int8x16_t Inputs;

INLINE Inputs load_inputs(const int8_t* from) { return vld1q_s8(from); }

typedef int32x4_t Partial;

INLINE Partial dot(Partial sum, Words codes, Inputs x, int quad) {
  // The intrinsic takes only a literal lane.
  switch (quad) {
    case 0:
      return vdotq_laneq_s32(sum, (int8x16_t)codes, x, 0);
    case 1:
      return vdotq_laneq_s32(sum, (int8x16_t)codes, x, 1);
    case 2:
      return vdotq_laneq_s32(sum, (int8x16_t)codes, x, 2);
    default:
      return vdotq_laneq_s32(sum, (int8x16_t)codes, x, 3);
  }
}

INLINE Partial add_quarter(Partial sum, Partial fourfold) { return vsraq_n_s32(sum, fourfold, 2); }

INLINE Ints widen(Partial sum, int16_t factor) { return (Ints)sum * (int32_t)factor; }

INLINE Floats load_bytes(const int8_t* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vld1_dup_s32((const int32_t*)from));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

// 9 * v >> 16 is (v + v / 8) >> 13, and a halving add keeps the carry.
INLINE Shorts carry_of_nine(Shorts v) { return vhaddq_u16(v, v >> 3) >> 12; }

INLINE void split_digits(Words pairs, Words digits[2]) {
  digits[0] = (Words)vqtbl1q_u8((uint8x16_t){HIGH_DIGITS}, (uint8x16_t)pairs);
  digits[1] = (Words)vqtbl1q_u8((uint8x16_t){LOW_DIGITS}, (uint8x16_t)pairs);
}
