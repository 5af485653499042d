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

// Digit `digit` of the couple in bytes 0 and 2, as 1 + code / 4. The exponent 5 rides above each byte: times
// three it is 15, that of 1, and a mask makes it 5 again. A pair costs a multiplication and two masks, since
// the compiler shares the steps among a couple's digits.
INLINE half2 couple_digit(uint couple, uint digit) {
  uint rest = (couple & 0x00FF00FFu) | 0x14001400u;
  UNROLL for (uint i = 0; i < BYTE_TRITS - 1; i++) {
    if (i < digit) rest = (3 * rest) & 0x14FF14FFu;
  }
  return as_type<half2>((3 * rest) & 0x3F003F00u);
}

// One output's quarter: its word, its couple of the second plane, and a couple that begins with its last
// pair.
INLINE half2 trit_pair(uint3 couples, uint pair) {
  uint which = pair / BYTE_TRITS;
  uint couple = which == 0 ? couples.x : which == 1 ? couples.x >> 8 : which == 2 ? couples.y : couples.z;
  return couple_digit(couple, pair % BYTE_TRITS);
}

// All four slots of a quarter.
struct TritQuarter {
  uint4 first;
  uint2 second;
  uint third;
};

INLINE uint last_couple(device const uchar* run, uint quarters, uint quarter) {
  uint bytes = ((device const ushort*)(run + THIRD_PLANE * quarters))[quarter];
  return (bytes | (bytes << 8)) & 0x00FF00FFu;
}

INLINE TritQuarter fetch_slots(device const uchar* run, uint quarters, uint quarter) {
  TritQuarter slots = {((device const uint4*)run)[quarter],
                       ((device const uint2*)(run + SECOND_PLANE * quarters))[quarter],
                       last_couple(run, quarters, quarter)};
  return slots;
}

// `slot` is a constant.
INLINE half2 slot_pair(TritQuarter slots, uint slot, uint pair) {
  if (pair == 3 * BYTE_TRITS) return couple_digit(slots.third, slot);
  return trit_pair(uint3(slots.first[slot], slots.second[slot / 2] >> (8 * (slot % 2)), 0u), pair);
}

// One slot, which may differ from lane to lane.
INLINE uint3 fetch_slot(device const uchar* run, uint quarters, uint quarter, uint slot) {
  uint second = ((device const uint*)(run + SECOND_PLANE * quarters))[2 * quarter + slot / 2];
  uint power_of_three = (0x1B090301u >> (8 * slot)) & 0xFFu;
  return uint3(((device const uint*)run)[4 * quarter + slot], second >> (8 * (slot % 2)),
               last_couple(run, quarters, quarter) * power_of_three);
}
