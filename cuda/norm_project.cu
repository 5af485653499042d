// norm_project: out = W norm(x), with W in F32. When decoding, side_project.cuh usually does this.
//
// Work    One block per DENSE_ROWS x DENSE_OUTPUTS, one warp per 4 x 8, over slices of 128 inputs that are
//         copied to shared memory DENSE_STAGES - 1 ahead.
// Bound   Shared memory: 13 loads for 32 dot products.

#include "pipeline.cuh"

namespace norm_project {

// One warp's ROWS x OUTPUTS entries of W norm(x), its lanes dividing the inputs.
template <int ROWS, int OUTPUTS>
struct DenseTile {
  float sums[ROWS][OUTPUTS] = {}, squares[ROWS] = {};

  // Takes in four inputs a lane.
  MF_DEVICE void add(float4 gain, const float4 (&x)[ROWS], const float4 (&weights)[OUTPUTS]) {
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      squares[r] = dot4(x[r], x[r], squares[r]);
#pragma unroll
      for (int o = 0; o < OUTPUTS; o++) sums[r][o] = dot4(x[r] * gain, weights[o], sums[r][o]);
    }
  }

  MF_DEVICE void store(const NormProjectParams& p, int firstRow, int firstOutput) {
    sumEachOverLanes<32>(squares);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const float factor = rsqrtf(__fdividef(squares[r], p.inputs) + p.epsilon);
      sumEachOverLanes<32>(sums[r]);
#pragma unroll
      for (int o = 0; o < OUTPUTS; o++) {
        if (laneId() == 0 && firstRow + r < p.rows && firstOutput + o < p.outputs) {
          p.out[(firstRow + r) * p.outputs + firstOutput + o] = sums[r][o] * factor;
        }
      }
    }
  }
};

constexpr int WARPS = DENSE_ROWS / 4 * (DENSE_OUTPUTS / 8);
// A slice is the rows of x, the rows of W, then the gain.
constexpr int LINES = DENSE_ROWS + DENSE_OUTPUTS + 1;
constexpr int LINES_EACH = (LINES + WARPS - 1) / WARPS;
using Slice = float4[LINES][32];

__global__ void __launch_bounds__(32 * WARPS) kernel(NormProjectParams p) {
  extern __shared__ __align__(128) char memory[];
  Slice* slices = reinterpret_cast<Slice*>(memory);
  startNext();
  const int warp = warpId(), lane = laneId(), count = p.inputs / 128;
  const int firstRow = blockIdx.y * DENSE_ROWS, firstOutput = blockIdx.x * DENSE_OUTPUTS;
  const float* lines[LINES_EACH];
#pragma unroll
  for (int i = 0; i < LINES_EACH; i++) {
    const int line = warp + i * WARPS;
    lines[i] = line < DENSE_ROWS ? p.x + size_t(min(firstRow + line, p.rows - 1)) * p.inputs
               : line < LINES - 1
                   ? p.weights + size_t(min(firstOutput + line - DENSE_ROWS, p.outputs - 1)) * p.inputs
                   : p.gain;
  }
  const auto fetch = [&](int slice) {
#pragma unroll
    for (int i = 0; i < LINES_EACH; i++) {
      const int line = warp + i * WARPS;
      if (line < LINES && slice < count)
        copy16(&slices[slice % DENSE_STAGES][line][lane], lines[i] + 128 * slice + 4 * lane);
    }
    closeCopies();
  };
  awaitInputs();

  const int row = 4 * (warp % (DENSE_ROWS / 4)), output = 8 * (warp / (DENSE_ROWS / 4));
  DenseTile<4, 8> tile;
  for (int slice = 0; slice < DENSE_STAGES - 1; slice++) fetch(slice);
  for (int slice = 0; slice < count; slice++) {
    awaitCopies<DENSE_STAGES - 2>();
    __syncthreads();
    fetch(slice + DENSE_STAGES - 1);
    const Slice& from = slices[slice % DENSE_STAGES];
    float4 x[4], weights[8];
#pragma unroll
    for (int i = 0; i < 4; i++) x[i] = from[row + i][lane];
#pragma unroll
    for (int i = 0; i < 8; i++) weights[i] = from[DENSE_ROWS + output + i][lane];
    tile.add(from[LINES - 1][lane], x, weights);
  }
  tile.store(p, firstRow + row, firstOutput + output);
}

MF_KERNEL("norm_project", kernel);

}  // namespace norm_project
