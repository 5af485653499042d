// norm, block_conv, chain and accept_drafts: the drafters' small ops.
//
// Work    norm: one block per row. block_conv: four channels a thread. chain: one block per walk, one warp
//         per candidate, with every codebook row that the walk could need prefetched first.
// Bound   Latency.

#include "matmul/narrowed.cuh"
#include "sampling.cuh"

namespace draft {

// A thread of a norm keeps HELD quads in registers, which are all that it has of a row up to 6,144 wide.
constexpr int NORM_THREADS = 512, STRIDE = 4 * NORM_THREADS, HELD = 3;
constexpr int CHAIN_WARPS = 16;

template <typename Params>
MF_DEVICE void storeQuad(const Params& p, uint32_t row, uint32_t first, float4 v) {
  store4(p.out + size_t(row) * p.width + first, v);
  if (p.narrows) storeNarrowed(p.narrowedOut, p.width, row, first, v);
}

__global__ void __launch_bounds__(NORM_THREADS) norm(NarrowingNormParams p) {
  __shared__ float squares[NORM_THREADS / 32];
  startNext();
  const float* x = p.x + size_t(blockIdx.x) * p.width;
  const int first = 4 * threadIdx.x, beyond = first + HELD * STRIDE;
  float4 gains[HELD], held[HELD];
  const auto read = [&](float4(&into)[HELD], const float* from) {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      into[i] = first + i * STRIDE < p.width ? load4(from + first + i * STRIDE) : splat4(0.0f);
  };
  read(gains, p.gain);
  awaitInputs();
  read(held, x);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < HELD; i++) sum = dot4(held[i], held[i], sum);
#pragma unroll 1
  for (int at = beyond; at < p.width; at += STRIDE) sum = dot4(load4(x + at), load4(x + at), sum);
  sum = sumLanes(sum);
  if (laneId() == 0) squares[threadIdx.x / 32] = sum;
  __syncthreads();
  const float total = sumLanes<NORM_THREADS / 32>(squares[laneId() % (NORM_THREADS / 32)]);
  const float factor = rsqrtf(__fdividef(total, p.width) + p.epsilon);
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    if (first + i * STRIDE < p.width)
      storeQuad(p, blockIdx.x, first + i * STRIDE, held[i] * factor * gains[i]);
  }
#pragma unroll 1
  for (int at = beyond; at < p.width; at += STRIDE)
    storeQuad(p, blockIdx.x, at, load4(x + at) * factor * load4(p.gain + at));
}

__global__ void __launch_bounds__(256) blockConv(NarrowingBlockConvParams p) {
  startNext();
  const int row = blockIdx.y, channel = 4 * (blockIdx.x * blockDim.x + threadIdx.x),
            at = row * p.width + channel;
  if (channel >= p.width) return;
  const float* base = p.base + 2 * p.side * p.width + channel;
  const float4 own = load4(base), before = load4(base + p.width);
  const float* computed = p.coefficients + (4 * row + 2 * p.side) * p.groups + channel / (p.width / p.groups);
  const bool hasBefore = row % p.blockRows > 0;
  awaitInputs();
  const float4 residual = p.hasResidual ? load4(p.residual + at) : splat4(0.0f);
  const float4 earlier = hasBefore ? load4(p.x + at - p.width) : splat4(0.0f);
  storeQuad(p, row, channel,
            residual + (own + splat4(computed[0])) * load4(p.x + at) +
                (before + splat4(computed[p.groups])) * earlier);
}

MF_DEVICE float4 loadBrains(const uint16_t* from) {
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  return {__uint_as_float(words.x << 16), __uint_as_float(words.x & 0xffff0000u),
          __uint_as_float(words.y << 16), __uint_as_float(words.y & 0xffff0000u)};
}

MF_DEVICE float penalised(const ChainParams& p, float score, int token, const SampleRecord& record) {
  if (record.slot < 0) return score;
  int count = sample::countOf(p.counts[size_t(record.slot) * p.vocab + token], record);
  for (int i = 0; i < record.drafts; i++) count += 2 * (p.tokens[record.firstDraft + i] == token);
  return sample::penalised(score, count, record);
}

// A candidate's score under its token's noise, or minus infinity if a filter drops it.
MF_DEVICE float noisyScore(const uint2* scored, int k, uint2 candidate, const SampleRecord& record) {
  const float own = __uint_as_float(candidate.y);
  float best = own, total = 0.0f, heavier = 0.0f;
  int above = 0;
  for (int i = 0; i < k; i++) best = fmaxf(best, __uint_as_float(scored[i].y));
  for (int i = 0; i < k; i++) {
    const float score = __uint_as_float(scored[i].y),
                weight = __expf(__fdividef(score - best, record.temperature));
    total += weight;
    if (score > own) above++, heavier += weight;
  }
  const float exponent = __fdividef(own - best, record.temperature);
  const bool dropped = (record.topK > 0 && above >= record.topK) || __expf(exponent) < record.minP ||
                       (record.topP < 1.0f && heavier >= record.topP * total);
  return above > 0 && dropped ? -INFINITY : exponent + sample::noise(candidate.x, record);
}

// Into the L1 cache, since each step of a walk waits for its loads.
MF_DEVICE void prefetchNear(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

__global__ void __launch_bounds__(32 * CHAIN_WARPS) chain(ChainParams p) {
  __shared__ uint2 scored[2][MAX_TOP_K], noisy[MAX_TOP_K];  // Token and score.
  startNext();
  awaitInputs();
  const int firstRow = blockIdx.x * p.depth, lines = p.rank / 64;
  const uint2* candidates = reinterpret_cast<const uint2*>(p.candidates) + firstRow * p.k;
  for (int i = threadIdx.x; i < p.depth * p.k * lines; i += blockDim.x) {
    const size_t at = size_t(candidates[i / lines].x) * p.rank + 64 * (i % lines);
    prefetchNear(p.predecessors + at);
    prefetchNear(p.successors + at);
  }
  for (int i = threadIdx.x; i < p.depth * p.rank / 32; i += blockDim.x)
    prefetchNear(p.features + firstRow * p.rank + 32 * i);
  if (threadIdx.x < p.depth) prefetchNear(p.records + firstRow + threadIdx.x);

  int32_t* walk = p.tokens + firstRow + blockIdx.x;
  uint32_t previous = walk[0];
  for (int step = 0; step < p.depth; step++) {
    const SampleRecord record = p.records[firstRow + step];
    // The penalties read the walk so far.
    if (record.slot >= 0) __syncthreads();
    const float* features = p.features + (firstRow + step) * p.rank;
    uint32_t* out = p.out + (firstRow + step) * (1 + p.k);
    for (int i = warpId(); i < p.k; i += CHAIN_WARPS) {
      const uint2 candidate = candidates[step * p.k + i];
      float sum = 0.0f;
#pragma unroll 2
      for (int at = 4 * laneId(); at < p.rank; at += 128) {
        const float4 query =
            loadBrains(p.predecessors + size_t(previous) * p.rank + at) * load4(features + at);
        sum = dot4(query, loadBrains(p.successors + size_t(candidate.x) * p.rank + at), sum);
      }
      const float score = __uint_as_float(candidate.y) + sumLanes(sum);
      if (laneId() == 0) {
        out[1 + i] = __float_as_uint(score);
        scored[step % 2][i] = {candidate.x, __float_as_uint(penalised(p, score, candidate.x, record))};
      }
    }
    __syncthreads();
    const uint2* field = scored[step % 2];
    if (record.temperature > 0.0f) {
      if (threadIdx.x < p.k) {
        const uint2 own = field[threadIdx.x];
        noisy[threadIdx.x] = {own.x, __float_as_uint(noisyScore(field, p.k, own, record))};
      }
      __syncthreads();
      field = noisy;
    }
    uint2 best = field[0];
#pragma unroll 8
    for (int i = 1; i < p.k; i++) {
      const uint2 other = field[i];
      best = __uint_as_float(other.y) > __uint_as_float(best.y) ? other : best;
    }
    previous = best.x;
    if (threadIdx.x == 0) walk[step + 1] = out[0] = previous;
  }
}

__global__ void __launch_bounds__(32) acceptDrafts(AcceptParams p) {
  startNext();
  awaitInputs();
  uint32_t first = p.drafts;
  for (uint32_t row = threadIdx.x; row < p.drafts; row += 32) {
    if (p.chosen[row * p.stride] != p.tokens[row + 1]) first = min(first, row);
  }
  first = __reduce_min_sync(ALL_LANES, first);
  if (threadIdx.x == 0) p.out[0] = first;
}

MF_KERNEL("norm", norm);
MF_KERNEL("block_conv", blockConv);
MF_KERNEL("chain", chain);
MF_KERNEL("accept_drafts", acceptDrafts);

}  // namespace draft
