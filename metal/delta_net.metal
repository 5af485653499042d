// delta_net: convolution, normalisation and the gated delta recurrence.
//
// Shapes  As DeltaNetOp gives them. `prepared` has a row of journalWidth for each step of each segment.
// Work    A SIMD-group keeps four value rows of a head's state in registers for the whole pass, four keys to
//         a lane. Steps go eight at a time: their queries, keys and values are staged in threadgroup memory,
//         then all SIMD-groups fold in the eight. delta_net convolves them as it stages them, which saves a
//         launch, but every threadgroup of a key head repeats the work. For many rows delta_prepare does it
//         once, and delta_net_prepared reads the result. New and replayed rows, in either form and at any
//         width, run the same arithmetic.
// Bound   Decoding: bandwidth, 64 KB read and 64 KB written for each head. Prefill: arithmetic, 4 operations
//         for each entry of the state and row, and two sums across lanes for each value row.
// Oracle  The reference deltaNet.

#include "common.h"

enum { HISTORY = CONV_TAPS - 1, BATCH = 8 };

// What a step has of each head.
enum { QUERY, KEY, VALUE, PARTS };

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

INLINE Timeline timeline_of(DELTA_NET_PARAMETERS, device const SegmentRecord* segment) {
  Timeline line;
  line.journal = journal + uint(2 * segment->slot + segment->bank) * p.journalRows * p.journalWidth;
  line.qkv = qkv + uint(segment->firstRow) * p.qkvStride;
  line.gates = gates + uint(segment->firstRow) * 2 * p.valueHeads;
  line.journalled = HISTORY + uint(segment->replay);
  line.conv_width = (2 * p.keyHeads + p.valueHeads) * DELTA_HEAD;
  line.first_pass = segment->start == 0;
  return line;
}

// With a branch here a convolution's loads would wait for each other, and Asahi would spill.
INLINE float4 raw_channels(thread const Timeline& line, constant DeltaNetScalars& p, uint t, uint channel) {
  bool fresh = t >= line.journalled;
  uint at = fresh ? (t - line.journalled) * p.qkvStride : t * p.journalWidth;
  float4 raw = load4((fresh ? line.qkv : line.journal) + at + channel);
  return fresh || !line.first_pass ? raw : float4(0.0f);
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

// A lane's four channels of step t. `head` counts through the queries, the keys and the values.
INLINE float4 convolved_head(thread const Timeline& line, constant DeltaNetScalars& p,
                             device const float* conv, uint t, uint head, uint lane) {
  float4 v = convolve(line, p, conv, t, head * DELTA_HEAD + 4 * lane);
  float to_unit = rsqrt(simd_sum(add_dot(0.0f, v, v)) + p.lengthEpsilon);
  return v * (head < 2 * p.keyHeads ? to_unit : 1.0f) * (head < p.keyHeads ? rsqrt(float(DELTA_HEAD)) : 1.0f);
}

// Metal has no log1p. The quotient undoes the rounding of 1 + small.
INLINE float softplus(float x) {
  float small = exp(-abs(x));
  float rounded = 1.0f + small;
  return max(x, 0.0f) + (rounded == 1.0f ? small : log(rounded) * small / (rounded - 1.0f));
}

INLINE float2 decay_and_beta(DELTA_NET_PARAMETERS, thread const Timeline& line, uint t, uint head) {
  float decay = exp(decayRate[head] * softplus(raw_gate(line, p, t + HISTORY, head) + decayBias[head]));
  return float2(decay, sigmoid(raw_gate(line, p, t + HISTORY, p.valueHeads + head)));
}

// A step's heads, then each value head's decay and beta. A segment has room for the most that it can replay.
INLINE device float* prepared_step(DELTA_NET_PARAMETERS, uint segment, uint t) {
  return prepared + (uint(segments[segment].firstRow) + segment * p.journalRows + t) * p.journalWidth;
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

// The grid is [heads of all three parts / SIMDS, steps, segments].
kernel void delta_prepare(DELTA_NET_ARGUMENTS, POSITION) {
  device const SegmentRecord* segment = segments + group.z;
  uint head = group.x * SIMDS + simd_index;
  uint t = group.y;
  Timeline line = timeline_of(DELTA_NET_NAMES, segment);
  if (segment->rows == 0 || t >= uint(segment->replay + segment->rows)) return;
  if (head * DELTA_HEAD >= line.conv_width) return;
  device float* into = prepared_step(DELTA_NET_NAMES, group.z, t);
  ((device float4*)into)[head * LANES + lane] = convolved_head(line, p, conv, t, head, lane);
  if (head < p.valueHeads && lane == 0) {
    ((device float2*)(into + line.conv_width))[head] = decay_and_beta(DELTA_NET_NAMES, line, t, head);
  }
}

// The grid is [DELTA_HEAD / DELTA_ROWS, valueHeads, segments]. `staged` is [BATCH][PARTS][LANES].
template <bool PREPARED>
INLINE void delta_steps(DELTA_NET_PARAMETERS, threadgroup float4* staged, threadgroup float2* rates,
                        uint3 group, uint simd_index, uint lane) {
  device const SegmentRecord* segment = segments + group.z;
  if (segment->rows == 0) return;
  uint first_row = uint(segment->firstRow);
  uint slot = uint(segment->slot);
  uint replay = uint(segment->replay);
  uint steps = replay + uint(segment->rows);
  uint settled = replay + uint(segment->commit);
  uint head = group.y;
  uint key_head = head / (p.valueHeads / p.keyHeads);
  uint first_value = head * DELTA_HEAD + group.x * DELTA_ROWS;
  Timeline line = timeline_of(DELTA_NET_NAMES, segment);

  uint state_row = slot * p.valueHeads * DELTA_HEAD + first_value + 4 * simd_index;
  device float4* stored = (device float4*)matrices + state_row * LANES + lane;
  bool empty = segment->start == segment->replay;
  float4 state[4];
  UNROLL for (uint i = 0; i < 4; i++) {
    float4 held = stored[i * LANES];
    state[i] = empty ? float4(0.0f) : held;
  }

  for (uint base = 0; base < steps; base += BATCH) {
    uint end = min(base + BATCH, steps);
    for (uint item = simd_index; item < (end - base) * PARTS; item += SIMDS) {
      uint t = base + item / PARTS;
      uint part = item % PARTS;
      uint source = part * p.keyHeads + (part == VALUE ? head : key_head);
      device const float* ready = PREPARED ? prepared_step(DELTA_NET_NAMES, group.z, t) : qkv;
      staged[item * LANES + lane] = PREPARED ? load4(ready + source * DELTA_HEAD + 4 * lane)
                                             : convolved_head(line, p, conv, t, source, lane);
      if (part == VALUE && lane == 0) {
        rates[item / PARTS] = PREPARED ? ((device const float2*)(ready + line.conv_width))[head]
                                       : decay_and_beta(DELTA_NET_NAMES, line, t, head);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint t = base; t < end; t++) {
      uint at = t - base;
      threadgroup const float4* parts = staged + at * PARTS * LANES;
      float4 k = parts[KEY * LANES + lane];
      float4 v = parts[VALUE * LANES + group.x * SIMDS + simd_index];
      float2 own = rates[at];
      float4 delta = fma(state_times(state, k), float4(-own.x), v) * own.y;
      UNROLL for (uint i = 0; i < 4; i++) state[i] = fma(k, float4(delta[i]), state[i] * own.x);
      if (t >= replay) {
        float4 result = state_times(state, parts[QUERY * LANES + lane]);
        device float* row = out + (first_row + t - replay) * p.valueHeads * DELTA_HEAD;
        if (lane == 0) ((device float4*)(row + first_value))[simd_index] = result;
      }
      if (t + 1 == settled) {
        UNROLL for (uint i = 0; i < 4; i++) stored[i * LANES] = state[i];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  bool appends = segment->commit < 0;
  uint bank = uint(appends ? segment->bank : 1 - segment->bank);
  uint in_place = appends ? line.journalled : 0;
  device float* next_journal = journal + ((2 * slot + bank) * p.journalRows + in_place) * p.journalWidth;
  uint worker = first_value / DELTA_ROWS * THREADS + simd_index * LANES + lane;
  uint workers = p.valueHeads * (DELTA_HEAD / DELTA_ROWS) * THREADS;
  write_journal(line, p, next_journal, settled + in_place, HISTORY + steps, worker, workers);
}

kernel void delta_net(DELTA_NET_ARGUMENTS, POSITION) {
  threadgroup float4 staged[BATCH * PARTS * LANES];
  threadgroup float2 rates[BATCH];
  delta_steps<false>(DELTA_NET_NAMES, staged, rates, group, simd_index, lane);
}

kernel void delta_net_prepared(DELTA_NET_ARGUMENTS, POSITION) {
  threadgroup float4 staged[BATCH * PARTS * LANES];
  threadgroup float2 rates[BATCH];
  delta_steps<true>(DELTA_NET_NAMES, staged, rates, group, simd_index, lane);
}
