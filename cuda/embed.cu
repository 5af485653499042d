// embed: out = signs * H(table[token]).
//
// Work    One block per chunk of a row, four inputs (one byte of codes) per thread.
// Bound   Latency.

#include "hadamard.cuh"

namespace embed {

template <int BLOCK>
__global__ void __launch_bounds__(256) kernel(EmbedParams p) {
  startNext();
  const int row = blockIdx.y, at = blockIdx.x * K_TILE + 4 * threadIdx.x,
            column = wrapped<BLOCK>(at, p.width);
  const float4 signs = BLOCK == 1 ? splat4(1.0f) : load4(p.signs + column);
  awaitInputs();
  const size_t start = size_t(p.tokens[row]) * p.width + column - blockIdx.x % BLOCK_CHUNKS<BLOCK> * K_TILE;
  const float4 v = transformInBlock<BLOCK>(acrossChunks<BLOCK>(blockIdx.x, [&](int chunk) {
    const size_t first = start + chunk * K_TILE;
    const int codes = reinterpret_cast<const uint8_t*>(p.codes)[first / 4];
    const float scale = __half2float(__ushort_as_half(p.scales[first / GROUP]));
    const auto weight = [&](int i) { return ((codes >> 2 * i & 3) - 1) * scale; };
    return float4{weight(0), weight(1), weight(2), weight(3)};
  }));
  if (at == column) store4(p.out + size_t(row) * p.width + at, v * signs * HADAMARD_SCALE<BLOCK>);
}

#define MF_EMBED(BLOCK) MF_KERNEL("embed_" #BLOCK, kernel<BLOCK>)
MF_EMBED(1);
MF_EMBED(512);
MF_EMBED(1024);
MF_EMBED(2048);
MF_EMBED(4096);

}  // namespace embed
