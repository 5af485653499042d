// norm, block_conv, chain: the small steps of a drafter.
//
// Shapes  See NormOp, BlockConvOp and ChainOp in src/graph/draft-ops.ts.
// Layout  Rows are contiguous, as are those of the selector's two BF16 tables.
// Work    norm, block_conv  Row x.
//         chain             Chain x, whose rows depend on each other.
// Bound   Reading each row once, and for chain the latency of k + 1 table rows at each step.
// Oracle  src/graph/reference/draft.ts.

#include "functions.h"

enum { SIDES = 2, LAGS = 2 };

static void norm(const void* params, const Task* task) {
  const NormParams* p = params;
  const size_t at = (size_t)task->x * p->width;
  rms_norm(p->x + at, p->gain, p->width, p->epsilon, p->out + at);
}

static void block_conv(const void* params, const Task* task) {
  const BlockConvParams* p = params;
  const size_t row = task->x, width = p->width, groups = p->groups, channels = width / groups;
  float* restrict out = p->out + row * width;
  for (size_t i = 0; i < width; i++) out[i] = p->hasResidual ? p->residual[row * width + i] : 0;
  for (size_t lag = 0; lag < LAGS && lag <= row % p->blockRows; lag++) {
    const size_t tap = p->side * LAGS + lag;
    const float *base = p->base + tap * width, *x = p->x + (row - lag) * width;
    for (size_t group = 0; group < groups; group++) {
      const float computed = p->coefficients[(row * SIDES * LAGS + tap) * groups + group];
      for (size_t i = group * channels; i < (group + 1) * channels; i++)
        out[i] += (base[i] + computed) * x[i];
    }
  }
}

static float affinity(const ChainParams* p, size_t previous, size_t row, size_t token) {
  Floats sum = {0};
  for (size_t i = 0, rank = p->rank; i < rank; i += LANES) {
    const Floats query =
        load_bf16(p->predecessors + previous * rank + i) * load(p->features + row * rank + i);
    sum = mul_add(query, load_bf16(p->successors + token * rank + i), sum);
  }
  return sum_lanes(sum);
}

static void chain(const void* params, const Task* task) {
  const ChainParams* p = params;
  const size_t k = p->k, first = (size_t)task->x * p->depth;
  uint32_t previous = (uint32_t)p->anchors[task->x];
  for (size_t row = first; row < first + p->depth; row++) {
    const struct {
      uint32_t token;
      float logit;
    }* candidates = (const void*)(p->candidates + row * 2 * k);
    uint32_t* out = p->out + row * (1 + k);
    float* scores = (float*)out + 1;
    size_t best = 0;
    for (size_t i = 0; i < k; i++) {
      scores[i] = candidates[i].logit + affinity(p, previous, row, candidates[i].token);
      if (scores[i] > scores[best]) best = i;
    }
    out[0] = previous = candidates[best].token;
  }
}
