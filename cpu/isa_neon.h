// NEON with the dot product extension. vector.h says what each operation does.

#include <arm_neon.h>

enum { PANEL_PLANES = 8 };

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
