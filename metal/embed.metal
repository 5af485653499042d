// embed: out = signs * H(table[token]).
//
// Shapes  codes [vocab, width / 16] u32 and scales [vocab, width / 128] f16, as in the checkpoint.
//         out [rows, width] f32. width is a multiple of 1024.
// Work    One threadgroup for 1024 columns of a row: about 20 operations a column.
// Bound   Launch latency: a row reads 17/64 of a byte and writes 4 for each column.
// Oracle  The reference embed.

#include "rotation.h"

kernel void embed(EMBED_ARGUMENTS, POSITION) {
  threadgroup float4 exchange[THREADS];
  uint token = uint(tokens[group.y]);
  uint at = group.x * HADAMARD_BLOCK + 4 * (simd_index * LANES + lane);

  uint bits = codes[token * (p.width / 16) + at / 16] >> (2 * (at % 16));
  float4 stored = float4(uint4(bits & 3, (bits >> 2) & 3, (bits >> 4) & 3, (bits >> 6) & 3)) - 1.0f;
  float scale = float(as_type<half>(scales[token * (p.width / GROUP) + at / GROUP]));
  float4 rotated = hadamard(stored * scale, exchange, simd_index, lane);
  *(device float4*)(out + group.y * p.width + at) = rotated * load4(signs + at);
}
