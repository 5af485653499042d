// embed: out = signs * H(table[token]).
//
// Shapes  codes [vocab, width / 16] u32 and scales [vocab, width / 128] f16, as in the checkpoint.
//         out [rows, width] f32. width is a multiple of 128 and of the block.
// Work    One threadgroup for 1024 columns of a row: about 20 operations a column.
// Bound   Launch latency: a row reads 17/64 of a byte and writes 4 for each column.
// Oracle  The reference embed.

#include "rotation.h"

kernel void embed(EMBED_ARGUMENTS, POSITION) {
  threadgroup float4 exchange[THREADS];
  uint token = uint(tokens[group.y]);
  uint at = group.x * K_TILE + 4 * (simd_index * LANES + lane);

  uint2 columns = columns_of(at, p.width, p.block);
  float4 sum = float4(0.0f);
  for (uint i = columns.x; i < columns.y; i += K_TILE) {
    uint bits = codes[token * (p.width / 16) + i / 16] >> (2 * (i % 16));
    float4 stored = float4(uint4(bits & 3, (bits >> 2) & 3, (bits >> 4) & 3, (bits >> 6) & 3)) - 1.0f;
    float scale = float(as_type<half>(scales[token * (p.width / GROUP) + i / GROUP]));
    sum = add_tile(sum, stored * scale, i, at, p.block);
  }
  float4 rotated = hadamard(sum, p.block, exchange, simd_index, lane);
  if (at < p.width) *(device float4*)(out + group.y * p.width + at) = with_signs(rotated, signs, at, p.block);
}
