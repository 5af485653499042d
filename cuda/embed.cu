// embed: out = signs * H(table[token]).
//
// Work    One block per chunk of a row, four inputs (one byte of codes) per thread.
// Bound   Latency.

#include "hadamard.cuh"

namespace embed {

__global__ void __launch_bounds__(256) kernel(EmbedParams p) {
  startNext();
  const int row = blockIdx.y, at = blockIdx.x * HADAMARD_BLOCK + 4 * threadIdx.x;
  const float4 signs = load4(p.signs + at);
  awaitInputs();
  const size_t first = size_t(p.tokens[row]) * p.width + at;
  const int codes = reinterpret_cast<const uint8_t*>(p.codes)[first / 4];
  const float scale = __half2float(__ushort_as_half(p.scales[first / GROUP]));
  const auto weight = [&](int i) { return ((codes >> 2 * i & 3) - 1) * scale; };
  const float4 v = transformInBlock({weight(0), weight(1), weight(2), weight(3)});
  store4(p.out + size_t(row) * p.width + at, v * signs * HADAMARD_SCALE);
}

MF_KERNEL("embed", kernel);

}  // namespace embed
