// layer_norm, linear_narrow and linear: the vision tower's norms and F16 matmuls.
//
// Shapes  See src/graph/vision-ops.ts.
// Layout  See half_tiles.cuh.
// Work    layer_norm, linear_narrow: a block for a row. linear: a block for LINEAR_TILE outputs at x and as
//         many rows at y, and a warp for 16 of those rows. Whatever lies past an edge arrives as zeros.
//         linear_hopper: the same with WIDE_OUTPUTS outputs, and 64 rows for each warp group. Any number of
//         groups gives the same bits.
// Bound   The matmuls: the tensor cores, and reads of the L2 cache, of which a larger tile needs fewer. The
//         others: memory.
// Oracle  src/graph/reference/vision.ts.

#include "matmul/group_mma.cuh"
#include "matmul/half_tiles.cuh"

namespace vision {

using namespace half_tiles;

__global__ void __launch_bounds__(ROW_THREADS) layerNorm(LayerNormParams p) {
  __shared__ float slots[2][ROW_WARPS];
  startNext();
  awaitInputs();
  const float* x = p.x + size_t(blockIdx.x) * p.width;
  const auto add = [](float a, float b) { return a + b; };
  float sum = 0.0f, squares = 0.0f;
  for (int at = 4 * threadIdx.x; at < p.width; at += 4 * ROW_THREADS)
    sum = dot4(load4(x + at), splat4(1.0f), sum);
  const float4 lessMean = splat4(-acrossWarps(sumLanes(sum), slots[0], add) / p.width);
  for (int at = 4 * threadIdx.x; at < p.width; at += 4 * ROW_THREADS) {
    const float4 centred = load4(x + at) + lessMean;
    squares = dot4(centred, centred, squares);
  }
  const float factor = rsqrtf(acrossWarps(sumLanes(squares), slots[1], add) / p.width + p.epsilon);
  for (int at = 4 * threadIdx.x; at < p.width; at += 4 * ROW_THREADS) {
    store4(p.out + size_t(blockIdx.x) * p.width + at,
           fma4((load4(x + at) + lessMean) * load4(p.gain + at), factor, load4(p.shift + at)));
  }
}

__global__ void __launch_bounds__(ROW_THREADS) narrow(LinearParams p) {
  startNext();
  awaitInputs();
  narrowRow(p.x, nullptr, 0.0f, p.inputs, p.narrowed, p.factors);
}

template <int ACTIVATION>
MF_DEVICE float activate(float x) {
  if constexpr (ACTIVATION == ACTIVATION_GELU_TANH)
    return x * sigmoid(1.59576912f * x * fmaf(0.044715f * x, x, 1.0f));
  if constexpr (ACTIVATION == ACTIVATION_GELU_ERF) return 0.5f * x * (1.0f + erff(0.707106781f * x));
  return x;
}

template <int ACTIVATION, int SUMS>
MF_DEVICE void storeRows(const LinearParams& p, const float (&sums)[SUMS], int firstRow, int firstOutput) {
  constexpr int AT_ONCE = SUMS / 8;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int row = firstRow + 8 * h + laneId() / 4, first = firstOutput + 2 * (laneId() % 4);
    if (row >= p.rows) continue;
    const float factor = p.factors[row];
    const size_t at = size_t(row) * p.outputs;
#pragma unroll
    for (int batch = 0; batch < SUMS / 4; batch += AT_ONCE) {
      // A load cannot pass a store, so several are issued before any.
      float2 results[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int n = batch + i, output = min(first + 8 * n, int(p.outputs) - 2);
        const float2 bias = *reinterpret_cast<const float2*>(p.biases + output);
        const float2 before =
            p.hasResidual ? *reinterpret_cast<const float2*>(p.residual + at + output) : float2{};
        results[i] = {before.x + activate<ACTIVATION>(fmaf(sums[4 * n + 2 * h], factor, bias.x)),
                      before.y + activate<ACTIVATION>(fmaf(sums[4 * n + 2 * h + 1], factor, bias.y))};
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int output = first + 8 * (batch + i);
        if (output < p.outputs) *reinterpret_cast<float2*>(p.out + at + output) = results[i];
      }
    }
  }
}

template <int ACTIVATION>
__global__ void __launch_bounds__(LINEAR_THREADS, RESIDENT_BLOCKS) linear(LinearParams p) {
  startNext();
  const int firstOutput = blockIdx.x * LINEAR_TILE, firstRow = blockIdx.y * LINEAR_TILE;
  awaitInputs();
  float sums[LINEAR_TILE / 2] = {};
  sumTile(sums, p.narrowed, firstRow, p.rows, p.weights, firstOutput, p.outputs, p.inputs);
  storeRows<ACTIVATION>(p, sums, firstRow + 16 * warpId(), firstOutput);
}

#if __CUDA_ARCH__ >= 900

template <int GROUPS>
__global__ void __launch_bounds__(128 * GROUPS, 1) linearHopper(LinearParams p) {
  constexpr int ROWS = 64 * GROUPS, STAGE_BYTES = (ROWS + WIDE_OUTPUTS) * LINE_BYTES;
  // The tensor cores may still be reading the stage before the one that they are given.
  constexpr int STAGES = WIDE_RING_BYTES / STAGE_BYTES, AHEAD = STAGES - 2;
  extern __shared__ __align__(128) char memory[];
  char* stages = memory + (-sharedAddress(memory) & 1023);
  startNext();
  const int firstOutput = blockIdx.x * WIDE_OUTPUTS, firstRow = blockIdx.y * ROWS;
  const int warp = warpId(), steps = (p.inputs + STAGE_INPUTS - 1) / STAGE_INPUTS;
  const auto stageOf = [&](int step) { return stages + step % STAGES * STAGE_BYTES; };
  const auto fetch = [&](int step) {
    if (step < steps) {
      fetchSide<ROWS, 128 * GROUPS>(stageOf(step), p.narrowed, firstRow, p.rows, p.inputs, step);
      fetchSide<WIDE_OUTPUTS, 128 * GROUPS>(stageOf(step) + ROWS * LINE_BYTES, p.weights, firstOutput,
                                            p.outputs, p.inputs, step);
    }
    closeCopies();
  };
  awaitInputs();
  for (int step = 0; step < AHEAD; step++) fetch(step);
  float sums[WIDE_OUTPUTS / 2] = {};
  holdRegisters(sums);
  for (int step = 0; step < steps; step++) {
    awaitCopies<AHEAD - 1>();
    fenceCopies();
    __syncthreads();
    const uint32_t stage = sharedAddress(stageOf(step));
    const uint64_t x = describeOperand(stage + warp / 4 * 64 * LINE_BYTES);
    const uint64_t weights = describeOperand(stage + ROWS * LINE_BYTES);
    beginGroupMmas();
#pragma unroll
    for (int s = 0; s < STAGE_INPUTS / 16; s++) startSharedMma(sums, x + 2 * s, weights + 2 * s);
    closeGroupMmas();
    fetch(step + AHEAD);
    awaitGroupMmas<1>(sums);
  }
  awaitGroupMmas<0>(sums);
  const int row = firstRow + 16 * warp;
  if (p.activation == ACTIVATION_NONE) storeRows<ACTIVATION_NONE>(p, sums, row, firstOutput);
  if (p.activation == ACTIVATION_GELU_TANH) storeRows<ACTIVATION_GELU_TANH>(p, sums, row, firstOutput);
  if (p.activation == ACTIVATION_GELU_ERF) storeRows<ACTIVATION_GELU_ERF>(p, sums, row, firstOutput);
}

#else

// Never launched: other GPUs run `linear`.
template <int GROUPS>
__global__ void linearHopper(LinearParams) {
  __trap();
}

#endif

MF_KERNEL("layer_norm", layerNorm);
MF_KERNEL("linear_narrow", narrow);
MF_KERNEL("linear_none", linear<ACTIVATION_NONE>);
MF_KERNEL("linear_geluTanh", linear<ACTIVATION_GELU_TANH>);
MF_KERNEL("linear_geluErf", linear<ACTIVATION_GELU_ERF>);
MF_KERNEL("linear_hopper_1", linearHopper<1>);
MF_KERNEL("linear_hopper_2", linearHopper<2>);
MF_KERNEL("linear_hopper_4", linearHopper<4>);

}  // namespace vision
