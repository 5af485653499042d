// How weights and rotated activations lie in memory. Within a group of 128 inputs, quad (s, t) is the four
// inputs from 16 s + 4 t, for s < 8 and t < 4. Each lane with that t meets it in both products.
#pragma once

#include "common.cuh"

constexpr int CHUNK_GROUPS = HADAMARD_BLOCK / GROUP;

// A matrix is [tile of TILE_ROWS rows][chunk of HADAMARD_BLOCK inputs] of these. In a paired matrix a tile is
// eight gate rows, then their eight up rows.
struct Record {
  // Lane 4 g + t has row g in x and y, and row g + 8 in z and w. Quad (s, t) is bits 2 (s % 4) and up of the
  // four bytes of word s / 4.
  uint4 codes[CHUNK_GROUPS][32];
  // Of rows g and g + 8.
  half2 scales[CHUNK_GROUPS][8];
};
static_assert(sizeof(Record) == RECORD_BYTES);

// The decode product counts each code as this many times its value.
constexpr int CODE_UNIT = 64;

// What turns a column's integer sum over one group into its share of the product.
struct ColumnTerms {
  // The activations' step, over CODE_UNIT.
  float scale;
  // -CODE_UNIT times the column's sum: codes are one more than the weights that they stand for.
  int offset;
};

// Decode activations are [pass][chunk] of these. Each has `columns` columns of signed bytes: first the bytes,
// as [group][half][column][t][4] words, with quads s = 0, 4, 1, 5 in the first half and 2, 6, 3, 7 in the
// second, then the terms, as [group][column].
struct ColumnChunk {
  int columns;

  MF_DEVICE int bytes() const { return columns * COLUMN_BYTES; }

  MF_DEVICE int quadsAt(int group, int half, int column, int t) const {
    return 16 * (((2 * group + half) * columns + column) * 4 + t);
  }

  MF_DEVICE int termsAt(int group, int column) const {
    return columns * HADAMARD_BLOCK + sizeof(ColumnTerms) * (group * columns + column);
  }
};
static_assert(COLUMN_BYTES == HADAMARD_BLOCK + CHUNK_GROUPS * sizeof(ColumnTerms));

// Prefill activations are F16 [64 inputs][row][128 bytes]. Inputs 0 and 2 of quad (s, t) are word t of the
// 16-byte piece 2 (s % 4), and inputs 1 and 3 are word t of the next piece. This is where a piece lies.
constexpr int SLAB_ROW_BYTES = 128;
MF_DEVICE int swizzledPiece(int row, int piece) { return row * SLAB_ROW_BYTES + 16 * (piece ^ row % 8); }
