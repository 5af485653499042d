// Ternary weights at five trits a byte, which kernels read when TRITS is set. ternary.h has the strips.
//
// Byte    Five codes as the first digits of a base-3 fraction, rounded up to 256ths. Times three, a byte
//         gives up its first digit in bits 8 and 9, and keeps the rest. Bytes go in couples, 16 bits apart:
//         one has even inputs and the other odd ones, so a couple gives five pairs of inputs.
// Run     Four outputs have 26 bytes for each quarter of a block, in three planes: a word for each slot,
//         whose two couples are pairs 0 to 9; a word for two slots, with a couple each for pairs 10 to 14;
//         and one couple, side by side, whose digit s is pair 15 of slot s.

#pragma once

#include "common.h"

enum { BYTE_TRITS = 5, RUN_QUARTER_BYTES = 26, SECOND_PLANE = 16, THIRD_PLANE = 24 };

// Pair `pair` of one output's quarter, in bits 8 and 9 of each half. Pairs are taken in order. `codes` has
// the output's word, its couple of the second plane, a couple that begins with its last pair, and the rest of
// the couple in use. `riding` is kept above each byte of that.
INLINE uint triple_couple(thread uint4& codes, uint pair, uint riding) {
  uint which = pair / BYTE_TRITS;
  uint couple = which == 0 ? codes.x : which == 1 ? codes.x >> 8 : which == 2 ? codes.y : codes.z;
  uint tripled = 3 * (pair % BYTE_TRITS == 0 ? (couple & 0x00FF00FFu) | riding : codes.w);
  codes.w = tripled & (riding | 0x00FF00FFu);
  return tripled;
}

// The same as 1 + code / 4. The exponent 5 rides along: times three it is 15, that of 1, and the mask makes
// it 5 again.
INLINE half2 next_trits(thread uint4& codes, uint pair) {
  return as_type<half2>(triple_couple(codes, pair, 0x14001400u) & 0x3F003F00u);
}

INLINE uint last_couple(device const uchar* run, uint quarters, uint quarter) {
  uint bytes = ((device const ushort*)(run + THIRD_PLANE * quarters))[quarter];
  return (bytes | (bytes << 8)) & 0x00FF00FFu;
}

INLINE uint4 slot_trits(uint first, uint second, uint last, uint slot) {
  uint power_of_three = (0x1B090301u >> (8 * slot)) & 0xFFu;
  return uint4(first, second >> (8 * (slot % 2)), last * power_of_three, 0u);
}

INLINE uint4 fetch_slot(device const uchar* run, uint quarters, uint quarter, uint slot) {
  uint first = ((device const uint*)run)[4 * quarter + slot];
  uint second = ((device const uint*)(run + SECOND_PLANE * quarters))[2 * quarter + slot / 2];
  return slot_trits(first, second, last_couple(run, quarters, quarter), slot);
}

// All four slots, in three loads.
INLINE void fetch_slots(thread uint4* slots, device const uchar* run, uint quarters, uint quarter) {
  uint4 first = ((device const uint4*)run)[quarter];
  uint2 second = ((device const uint2*)(run + SECOND_PLANE * quarters))[quarter];
  uint last = last_couple(run, quarters, quarter);
  UNROLL for (uint slot = 0; slot < 4; slot++) slots[slot] =
      slot_trits(first[slot], second[slot / 2], last, slot);
}
