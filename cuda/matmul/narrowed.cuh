// The input of an affine matmul: BF16 [eight rows][pair of runs of 16 inputs][lane][run], so that a warp's
// every load of it is contiguous. Lane 4 g + t has inputs 4 t and up of each run of row g. Rows that only
// fill an eight hold anything.
#pragma once

#include "dense_tiles.cuh"

// Where the four inputs from `first` of a row lie.
MF_DEVICE uint2* narrowedQuad(void* narrowed, uint32_t width, uint32_t row, uint32_t first) {
  return static_cast<uint2*>(narrowed) +
         (2 * (row / 8 * width + first / 32 * 32 + row % 8 * 4 + first / 4 % 4) + first / 16 % 2);
}

MF_DEVICE void storeNarrowed(void* narrowed, uint32_t width, uint32_t row, uint32_t first, float4 v) {
  *narrowedQuad(narrowed, width, row, first) = {packBrains(v.x, v.y), packBrains(v.z, v.w)};
}

MF_DEVICE void storeNarrowed(void* narrowed, uint32_t width, uint32_t row, uint32_t input, float value) {
  reinterpret_cast<uint16_t*>(narrowedQuad(narrowed, width, row, input))[input % 4] = packBrains(value, 0.0f);
}
