// repack: moves ternary rows from the checkpoint's layout to that of ternary.h. No value changes.
//
// Shapes  codes [rows, inputs / 16] u32, scales [rows, inputs / 128] f16. rows is a multiple of STRIP_ROWS.
// Work    One thread for 32 weights: about 50 bit operations.
// Bound   Memory bandwidth: 17/64 of a byte read and written for each weight.
// Oracle  The reference product, on the matrices that this loads.

#include "ternary.h"

// Codes 0, 2, 4 and so on, side by side in the low 16 bits.
INLINE uint even_codes(uint word) {
  word &= 0x33333333u;
  word = (word | (word >> 2)) & 0x0F0F0F0Fu;
  word = (word | (word >> 4)) & 0x00FF00FFu;
  return (word | (word >> 8)) & 0x0000FFFFu;
}

INLINE uint split_codes(uint word) { return even_codes(word) | (even_codes(word >> 2) << 16); }

kernel void repack(REPACK_ARGUMENTS, POSITION) {
  uint output = group.y * SIMDS + simd_index;
  uint quarter = group.x * LANES + lane;
  uint source = p.paired != 0 ? output / 2 + output % 2 * (p.rows / 2) : output;

  uint2 words = ((device const uint2*)codes)[source * (p.inputs / QUARTER) + quarter];
  device uint2* cells = (device uint2*)(out + cells_offset(output, p.inputs));
  cells[slot_index(output, quarter)] = uint2(split_codes(words.x), split_codes(words.y));
  if (quarter % 4 == 0) {
    device ushort* row_scales = (device ushort*)(out + scales_offset(output, p.inputs));
    row_scales[quarter] = scales[source * (p.inputs / GROUP) + quarter / 4];
  }
}
