// delta_net: convolution, normalisation and the gated delta recurrence, in one launch for either phase.
//
// Shapes  As DeltaNetOp gives them. The grid is [DELTA_HEAD / DELTA_ROWS, valueHeads, segments].
// Work    A SIMD-group keeps four value rows of a head's state in registers for the whole pass, four keys to
//         a lane. Rows of the pass go eight at a time: each SIMD-group prepares one in threadgroup memory,
//         then all fold in the eight. New and replayed rows run the same instructions, at any width.
// Bound   Decoding: bandwidth, 64 KB read and 64 KB written for each head. Prefill: arithmetic, 4 operations
//         for each entry of the state and row, and two sums across lanes for each value row.
// Oracle  The reference deltaNet.

#include "common.h"

enum { HISTORY = CONV_TAPS - 1, BATCH = SIMDS };

// A segment's raw inputs: `journalled` rows from the journal, then the rows of this pass.
struct Timeline {
  device const float* journal;
  device const float* qkv;
  device const float* gates;
  uint journalled;
  uint conv_width;
  // A sequence's first pass has zeros for its history.
  bool first_pass;
};

INLINE float4 raw_channels(thread const Timeline& line, constant DeltaNetScalars& p, uint t, uint channel) {
  if (t >= line.journalled) return load4(line.qkv + (t - line.journalled) * p.qkvStride + channel);
  if (line.first_pass) return float4(0.0f);
  return load4(line.journal + t * p.journalWidth + channel);
}

INLINE float raw_gate(thread const Timeline& line, constant DeltaNetScalars& p, uint t, uint gate) {
  if (t >= line.journalled) return line.gates[(t - line.journalled) * 2 * p.valueHeads + gate];
  return line.first_pass ? 0.0f : line.journal[t * p.journalWidth + line.conv_width + gate];
}

// Four channels of silu(conv), over rows t to t + HISTORY.
INLINE float4 convolve(thread const Timeline& line, constant DeltaNetScalars& p, device const float* conv,
                       uint t, uint channel) {
  float4 a = load4(conv + CONV_TAPS * channel);
  float4 b = load4(conv + CONV_TAPS * (channel + 1));
  float4 c = load4(conv + CONV_TAPS * (channel + 2));
  float4 d = load4(conv + CONV_TAPS * (channel + 3));
  float4 sum = float4(0.0f);
  UNROLL for (uint tap = 0; tap < CONV_TAPS; tap++) {
    sum = fma(float4(a[tap], b[tap], c[tap], d[tap]), raw_channels(line, p, t + tap, channel), sum);
  }
  return sum * sigmoid(sum);
}

INLINE float4 unit_length(float4 v, float epsilon) {
  return v * rsqrt(simd_sum(add_dot(0.0f, v, v)) + epsilon);
}

// Metal has no log1p. The quotient undoes the rounding of 1 + small.
INLINE float softplus(float x) {
  float small = exp(-abs(x));
  float rounded = 1.0f + small;
  return max(x, 0.0f) + (rounded == 1.0f ? small : log(rounded) * small / (rounded - 1.0f));
}

// Each of the SIMD-group's four value rows, times a vector that is spread over its lanes.
INLINE float4 state_times(thread const float4* state, float4 v) {
  return simd_sum(float4(add_dot(0.0f, state[0], v), add_dot(0.0f, state[1], v), add_dot(0.0f, state[2], v),
                         add_dot(0.0f, state[3], v)));
}

// Copies rows `from` up to `to`. `worker` is one of the `workers` threads that the segment has.
INLINE void write_journal(thread const Timeline& line, constant DeltaNetScalars& p, device float* into,
                          uint from, uint to, uint worker, uint workers) {
  uint runs = line.conv_width / 4;
  uint per_row = runs + 2 * p.valueHeads;
  for (uint i = worker; i < (to - from) * per_row; i += workers) {
    uint row = i / per_row;
    uint item = i % per_row;
    device float* entry = into + row * p.journalWidth;
    if (item < runs) {
      ((device float4*)entry)[item] = raw_channels(line, p, from + row, 4 * item);
    } else {
      entry[line.conv_width + item - runs] = raw_gate(line, p, from + row, item - runs);
    }
  }
}

kernel void delta_net(DELTA_NET_ARGUMENTS, POSITION) {
  threadgroup float4 queries[BATCH * LANES];
  threadgroup float4 keys[BATCH * LANES];
  threadgroup float4 values[BATCH * SIMDS];
  threadgroup float2 decay_and_beta[BATCH];

  device const SegmentRecord* segment = segments + group.z;
  if (segment->rows == 0) return;
  uint first_row = uint(segment->firstRow);
  uint slot = uint(segment->slot);
  uint bank = uint(segment->bank);
  uint replay = uint(segment->replay);
  uint steps = replay + uint(segment->rows);
  uint settled = replay + uint(segment->commit);
  uint head = group.y;
  uint key_head = head / (p.valueHeads / p.keyHeads);
  uint first_value = head * DELTA_HEAD + group.x * DELTA_ROWS;

  Timeline line;
  line.journal = journal + (2 * slot + bank) * p.journalRows * p.journalWidth;
  line.qkv = qkv + first_row * p.qkvStride;
  line.gates = gates + first_row * 2 * p.valueHeads;
  line.journalled = HISTORY + replay;
  line.conv_width = (2 * p.keyHeads + p.valueHeads) * DELTA_HEAD;
  line.first_pass = segment->start == 0;

  uint state_row = slot * p.valueHeads * DELTA_HEAD + first_value + 4 * simd_index;
  device float4* stored = (device float4*)matrices + state_row * LANES + lane;
  float4 state[4];
  UNROLL for (uint i = 0; i < 4; i++) {
    state[i] = float4(0.0f);
    if (segment->start != segment->replay) state[i] = stored[i * LANES];
  }

  for (uint base = 0; base < steps; base += BATCH) {
    uint own = base + simd_index;
    if (own < steps) {
      float4 q = convolve(line, p, conv, own, key_head * DELTA_HEAD + 4 * lane);
      float4 k = convolve(line, p, conv, own, (p.keyHeads + key_head) * DELTA_HEAD + 4 * lane);
      queries[simd_index * LANES + lane] = unit_length(q, p.lengthEpsilon) * rsqrt(float(DELTA_HEAD));
      keys[simd_index * LANES + lane] = unit_length(k, p.lengthEpsilon);
      if (lane < SIMDS) {
        uint channel = 2 * p.keyHeads * DELTA_HEAD + first_value + 4 * lane;
        values[simd_index * SIMDS + lane] = convolve(line, p, conv, own, channel);
      }
      if (lane == 0) {
        float decay =
            exp(decayRate[head] * softplus(raw_gate(line, p, own + HISTORY, head) + decayBias[head]));
        float beta = sigmoid(raw_gate(line, p, own + HISTORY, p.valueHeads + head));
        decay_and_beta[simd_index] = float2(decay, beta);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint t = base; t < min(base + BATCH, steps); t++) {
      uint at = t - base;
      float4 k = keys[at * LANES + lane];
      float2 rates = decay_and_beta[at];
      float4 delta = fma(state_times(state, k), float4(-rates.x), values[at * SIMDS + simd_index]) * rates.y;
      UNROLL for (uint i = 0; i < 4; i++) state[i] = fma(k, float4(delta[i]), state[i] * rates.x);
      if (t >= replay) {
        float4 result = state_times(state, queries[at * LANES + lane]);
        device float* row = out + (first_row + t - replay) * p.valueHeads * DELTA_HEAD;
        if (lane == 0) ((device float4*)(row + first_value))[simd_index] = result;
      }
      if (t + 1 == settled) {
        UNROLL for (uint i = 0; i < 4; i++) stored[i * LANES] = state[i];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  device float* next_journal = journal + (2 * slot + 1 - bank) * p.journalRows * p.journalWidth;
  uint worker = first_value / DELTA_ROWS * THREADS + simd_index * LANES + lane;
  uint workers = p.valueHeads * (DELTA_HEAD / DELTA_ROWS) * THREADS;
  write_journal(line, p, next_journal, settled, HISTORY + steps, worker, workers);
}
