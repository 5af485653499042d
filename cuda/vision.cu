// layer_norm, linear_narrow and linear: the vision tower's norms and F16 matmuls.
//
// Shapes  See src/graph/vision-ops.ts.
// Layout  `narrowed` is x as F16 [rows, inputs], each row divided by the power of two in `factors`. A stage
//         of shared memory is LINEAR_TILE rows of x and as many of W, 64 inputs each, with the 128-byte
//         swizzle.
// Work    layer_norm, linear_narrow: a block for a row. linear: a block for LINEAR_TILE outputs at x and as
//         many rows at y, and a warp for 16 of those rows. Whatever lies past an edge arrives as zeros.
// Bound   linear: the tensor cores, and 64 operations for each byte from the L2 cache. The others: memory.
// Oracle  src/graph/reference/vision.ts.

#include "mma.cuh"
#include "pipeline.cuh"

namespace vision {

constexpr int ROW_WARPS = ROW_THREADS / 32;

// Joins a value from each warp of a row's block. `slots` is used once.
template <typename Join>
MF_DEVICE float acrossWarps(float own, float (&slots)[ROW_WARPS], Join join) {
  if (laneId() == 0) slots[threadIdx.x / 32] = own;
  __syncthreads();
  float all = slots[0];
#pragma unroll
  for (int i = 1; i < ROW_WARPS; i++) all = join(all, slots[i]);
  return all;
}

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
  __shared__ float slots[ROW_WARPS];
  startNext();
  awaitInputs();
  const float* x = p.x + size_t(blockIdx.x) * p.inputs;
  float largest = 0x1p-100f;
  for (int at = 4 * threadIdx.x; at < p.inputs; at += 4 * ROW_THREADS) {
    const float4 v = load4(x + at);
    largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
  }
  largest = acrossWarps(maxLanes(largest), slots, [](float a, float b) { return fmaxf(a, b); });
  // The largest value lands between 2^14 and 2^15.
  const float factor = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-14f,
              inverse = 1.0f / factor;
  if (threadIdx.x == 0) p.factors[blockIdx.x] = factor;
  uint2* to = static_cast<uint2*>(p.narrowed) + size_t(blockIdx.x) * (p.inputs / 4);
  for (int at = 4 * threadIdx.x; at < p.inputs; at += 4 * ROW_THREADS) {
    const float4 v = load4(x + at) * inverse;
    to[at / 4] = {packHalves(v.x, v.y), packHalves(v.z, v.w)};
  }
}

constexpr int LINEAR_THREADS = 2 * LINEAR_TILE;
constexpr int LINE_BYTES = 2 * STAGE_INPUTS, SIDE_BYTES = LINEAR_TILE * LINE_BYTES;

// Of the 16 bytes at `piece` of a row, from the start of a side.
MF_DEVICE uint32_t offsetOf(int row, int piece) { return row * LINE_BYTES + 16 * (piece ^ row % 8); }

// Starts copying one stage's part of the rows from `first` of an F16 [rows, inputs].
MF_DEVICE void fetchSide(char* to, const void* matrix, int first, int rows, int inputs, int step) {
  const int piece = threadIdx.x % 8, input = step * STAGE_INPUTS + 8 * piece;
#pragma unroll
  for (int i = 0; i < LINEAR_TILE; i += LINEAR_THREADS / 8) {
    const int row = i + threadIdx.x / 8;
    const bool wanted = first + row < rows && input < inputs;
    const size_t at = wanted ? size_t(first + row) * inputs + input : 0;
    copy16(to + offsetOf(row, piece), static_cast<const half*>(matrix) + at, wanted);
  }
}

// sums += the warp's rows of x times every row of W, for the stage at this address.
MF_DEVICE void addStage(float (&sums)[LINEAR_TILE / 2], uint32_t stage, int warp) {
  constexpr int STEPS = STAGE_INPUTS / 16;
  const int lane = laneId();
  uint32_t a[STEPS][4];
#pragma unroll
  for (int s = 0; s < STEPS; s++) {
    const uint4 m = loadMatrices(stage + offsetOf(16 * warp + lane % 16, 2 * s + lane / 16));
    a[s][0] = m.x, a[s][1] = m.y, a[s][2] = m.z, a[s][3] = m.w;
  }
  const uint32_t weights = stage + SIDE_BYTES;
#if __CUDA_ARCH__ >= 900
  beginGroupMmas();
#pragma unroll
  for (int s = 0; s < STEPS; s++) startGroupMma<LINEAR_TILE>(sums, a[s], weights + 32 * s);
  finishGroupMmas(sums);
#else
#pragma unroll
  for (int s = 0; s < STEPS; s += 2) {
#pragma unroll
    for (int n = 0; n < LINEAR_TILE / 8; n++) {
      const uint4 b = loadMatrices(weights + 8 * n * LINE_BYTES + offsetOf(lane % 8, 2 * s + lane / 8));
      mmaHalves(sums + 4 * n, a[s], b.x, b.y);
      mmaHalves(sums + 4 * n, a[s + 1], b.z, b.w);
    }
  }
#endif
}

template <int ACTIVATION>
MF_DEVICE float activate(float x) {
  if constexpr (ACTIVATION == ACTIVATION_GELU_TANH)
    return x * sigmoid(1.59576912f * x * fmaf(0.044715f * x, x, 1.0f));
  if constexpr (ACTIVATION == ACTIVATION_GELU_ERF) return 0.5f * x * (1.0f + erff(0.707106781f * x));
  return x;
}

template <int ACTIVATION>
MF_DEVICE void storeRows(const LinearParams& p, const float (&sums)[LINEAR_TILE / 2], int firstRow,
                         int firstOutput) {
  constexpr int AT_ONCE = 8;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int row = firstRow + 8 * h + laneId() / 4, first = firstOutput + 2 * (laneId() % 4);
    if (row >= p.rows) continue;
    const float factor = p.factors[row];
    const size_t at = size_t(row) * p.outputs;
#pragma unroll
    for (int batch = 0; batch < LINEAR_TILE / 8; batch += AT_ONCE) {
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

// Only Hopper has the shared memory for two blocks on a multiprocessor.
#if __CUDA_ARCH__ >= 900
constexpr int RESIDENT_BLOCKS = 2;
#else
constexpr int RESIDENT_BLOCKS = 1;
#endif

template <int ACTIVATION>
__global__ void __launch_bounds__(LINEAR_THREADS, RESIDENT_BLOCKS) linear(LinearParams p) {
  constexpr int AHEAD = LINEAR_STAGES - 1;
  extern __shared__ __align__(128) char memory[];
  startNext();
  char* stages = memory + (-sharedAddress(memory) & 1023);
  const int warp = warpId(), steps = (p.inputs + STAGE_INPUTS - 1) / STAGE_INPUTS;
  const int firstOutput = blockIdx.x * LINEAR_TILE, firstRow = blockIdx.y * LINEAR_TILE;
  const auto stageOf = [&](int step) { return stages + step % LINEAR_STAGES * 2 * SIDE_BYTES; };
  const auto fetch = [&](int step) {
    if (step < steps) {
      fetchSide(stageOf(step), p.narrowed, firstRow, p.rows, p.inputs, step);
      fetchSide(stageOf(step) + SIDE_BYTES, p.weights, firstOutput, p.outputs, p.inputs, step);
    }
    closeCopies();
  };

  awaitInputs();
  for (int step = 0; step < AHEAD; step++) fetch(step);
  float sums[LINEAR_TILE / 2] = {};
  for (int step = 0; step < steps; step++) {
    awaitCopies<AHEAD - 1>();
    fenceCopies();
    __syncthreads();
    fetch(step + AHEAD);
    addStage(sums, sharedAddress(stageOf(step)), warp);
  }
  storeRows<ACTIVATION>(p, sums, firstRow + 16 * warp, firstOutput);
}

MF_KERNEL("layer_norm", layerNorm);
MF_KERNEL("linear_narrow", narrow);
MF_KERNEL("linear_none", linear<ACTIVATION_NONE>);
MF_KERNEL("linear_geluTanh", linear<ACTIVATION_GELU_TANH>);
MF_KERNEL("linear_geluErf", linear<ACTIVATION_GELU_ERF>);

}  // namespace vision
