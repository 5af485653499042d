// sample: one token from each row of logits, by the best score under Gumbel noise.
//
// Shapes  As SampleOp gives them. scores [rows, slices, 1 + STRIPE_COLUMNS, THREADS] u32. A thread's columns
//         of a slice are a stripe, stored as its peak, which is the best of its ranks, and then those ranks.
//         partials [rows, p.slices, MAX_LOGPROBS + 1] pairs: a slice's likeliest, then its largest and its
//         sum.
// Work    sample_scores applies the bias, the mask and the penalties, on the whole GPU, as sample_likeliest
//         searches the rows that want log-probabilities. sample_draw has a threadgroup for a row, and
//         reads only stripes whose peak can matter. Top-k bisects the ranks. Top-p needs no edge: a token is
//         drawn, and if too much weight lies above it, the same noise draws again among those above. Nothing
//         is sorted, and sums have one order, so a row's token depends on the row and its record alone.
// Bound   Latency. Scoring moves 8 bytes a logit, or 12 with penalties. A step of top-k reads the peaks, 1/8
//         of a byte a logit, and at most k stripes. A draw, or a sum of weights, is at most 4 bytes and 40
//         operations a logit, and top-p takes 1 + ln(1 / topP) of each on average.
// Oracle  The reference sample.

#include "largest.h"
#include "sampling.h"

enum {
  STRIPE_COLUMNS = SAMPLE_SLICE / THREADS,
  SLICE_WORDS = SAMPLE_SLICE + THREADS,
  LIST_PAIRS = MAX_LOGPROBS + 1
};

// Noise lies between -2.9 and 22.9, so a token that is further below the best cannot win.
constant float HOPELESS = -26.0f;

constant uint MINUS_INFINITY = 0xFF800000u;

INLINE uint slice_count(uint width) { return (width + SAMPLE_SLICE - 1) / SAMPLE_SLICE; }

// The grid is [slices, rows].
kernel void sample_scores(SAMPLE_ARGUMENTS, POSITION) {
  device const SampleRecord* record = records + group.y;
  uint worker = simd_index * LANES + lane;
  device uint* stripe =
      (device uint*)scores + (group.y * slice_count(p.width) + group.x) * SLICE_WORDS + worker;
  int slot = record->slot;
  int bias_row = record->biasRow;
  uint peak = 0;
  for (uint i = 0; i < STRIPE_COLUMNS; i++) {
    uint column = group.x * SAMPLE_SLICE + i * THREADS + worker;
    uint rank = 0;
    if (column < p.width) {
      float score = logits[group.y * p.width + column];
      if (bias_row >= 0) score += biases[uint(bias_row) * p.width + column];
      if (slot >= 0) score = penalised(score, record, tokens, counts[uint(slot) * p.width + column], column);
      bool barred =
          p.maskWords != 0 && (masks[group.y * p.maskWords + column / 32] >> (column % 32) & 1u) == 0;
      rank = rank_of(barred ? MINUS_INFINITY : as_type<uint>(score));
    }
    stripe[(1 + i) * THREADS] = rank;
    peak = max(peak, rank);
  }
  stripe[0] = peak;
}

// A thread's part of a row: its stripe in each slice.
struct Stripes {
  device const uint* first;
  uint slices;
  uint worker;
};

INLINE uint peak_of(Stripes own, uint slice) { return own.first[slice * SLICE_WORDS]; }

INLINE uint rank_at(Stripes own, uint slice, uint i) {
  return own.first[slice * SLICE_WORDS + (1 + i) * THREADS];
}

INLINE uint column_at(Stripes own, uint slice, uint i) {
  return slice * SAMPLE_SLICE + i * THREADS + own.worker;
}

// `scratch` is SIMDS long, and is free afterwards.
INLINE uint2 best_of_threads(uint2 entry, threadgroup uint2* scratch, uint simd_index, uint lane) {
  uint2 best = best_of_lanes(entry);
  if (lane == 0) scratch[simd_index] = best;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  best = scratch[lane % SIMDS];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return best_of_lanes(best);
}

INLINE uint2 likeliest(Stripes own) {
  uint peak = 0;
  uint best_slice = 0;
  for (uint slice = 0; slice < own.slices; slice++) {
    uint rank = peak_of(own, slice);
    best_slice = rank > peak ? slice : best_slice;
    peak = max(peak, rank);
  }
  uint first = 0;
  UNROLL for (uint i = STRIPE_COLUMNS; i > 0; i--) first =
      rank_at(own, best_slice, i - 1) == peak ? i - 1 : first;
  return uint2(peak, column_at(own, best_slice, first));
}

INLINE float count_peaks(Stripes own, uint least) {
  uint count = 0;
  for (uint slice = 0; slice < own.slices; slice++) count += peak_of(own, slice) >= least ? 1u : 0u;
  return float(count);
}

INLINE float count_ranks(Stripes own, uint least) {
  uint count = 0;
  for (uint slice = 0; slice < own.slices; slice++) {
    if (peak_of(own, slice) < least) continue;
    UNROLL for (uint i = 0; i < STRIPE_COLUMNS; i++) count += rank_at(own, slice, i) >= least ? 1u : 0u;
  }
  return float(count);
}

// A rank that only the best k tokens and their ties reach. Counts stay below 2^24, so floats hold them.
INLINE uint top_k_edge(Stripes own, float k, uint best, threadgroup float* scratch, uint simd_index,
                       uint lane) {
  uint low = 1;
  uint high = best;
  while (low < high) {
    uint middle = high - (high - low) / 2;
    float count = sum_of_threads(count_peaks(own, middle), scratch, simd_index, lane);
    if (count <= k) count = sum_of_threads(count_ranks(own, middle), scratch, simd_index, lane);
    if (count == k) return middle;
    low = count > k ? middle : low;
    high = count > k ? high : middle - 1;
  }
  return low;
}

// What a row's weights and noise are made from.
struct Odds {
  float best;
  float temperature;
  float min_p;
  uint key0;
  uint key1;
};

INLINE float log_weight(Odds odds, uint rank) { return (value_of(rank) - odds.best) / odds.temperature; }

INLINE float weight_from(Stripes own, Odds odds, uint least) {
  float sum = 0.0f;
  for (uint slice = 0; slice < own.slices; slice++) {
    if (peak_of(own, slice) < least) continue;
    float part = 0.0f;
    UNROLL for (uint i = 0; i < STRIPE_COLUMNS; i++) {
      uint rank = rank_at(own, slice, i);
      part += rank >= least ? exp(log_weight(odds, rank)) : 0.0f;
    }
    sum += part;
  }
  return sum;
}

INLINE bool can_win(Odds odds, uint rank, uint least) {
  if (rank < least) return false;
  float exponent = log_weight(odds, rank);
  return exponent >= HOPELESS && exp(exponent) >= odds.min_p;
}

INLINE uint2 luckiest(Stripes own, Odds odds, uint least) {
  uint2 best = no_entry();
  for (uint slice = 0; slice < own.slices; slice++) {
    if (!can_win(odds, peak_of(own, slice), least)) continue;
    for (uint i = 0; i < STRIPE_COLUMNS; i++) {
      uint rank = rank_at(own, slice, i);
      if (!can_win(odds, rank, least)) continue;
      uint column = column_at(own, slice, i);
      float noisy = log_weight(odds, rank) + gumbel_noise(odds.key0, odds.key1, column);
      uint luck = rank_of(as_type<uint>(noisy));
      if (luck > best.x) best = uint2(luck, column);
    }
  }
  return best;
}

// exp(logit - largest) for a rank, which is 0 for minus infinity even if that is the largest.
INLINE float share_of(uint rank, uint largest) {
  return rank > rank_of(MINUS_INFINITY) ? exp(value_of(rank) - value_of(largest)) : 0.0f;
}

// The grid is [p.slices, rows].
kernel void sample_likeliest(SAMPLE_ARGUMENTS, POSITION) {
  threadgroup uint2 lists[SIMDS * MAX_LOGPROBS];
  threadgroup uint2 entries[SIMDS];
  threadgroup float sums[SIMDS];
  uint k = uint(records[group.y].likeliest);
  if (k == 0) return;
  device const uint* row = (device const uint*)logits + group.y * p.width;
  device uint2* list = (device uint2*)partials + (group.y * p.slices + group.x) * LIST_PAIRS;
  uint worker = simd_index * LANES + lane;
  uint first = group.x * THREADS + worker;
  uint stride = p.slices * THREADS;

  uint2 own = best_of_columns(row, first, stride, p.width, false, no_entry());
  uint largest = best_of_threads(own, entries, simd_index, lane).x;
  float sum = 0.0f;
  for (uint column = first; column < p.width; column += stride)
    sum += share_of(rank_of(row[column]), largest);
  sum = sum_of_threads(sum, sums, simd_index, lane);
  if (worker == 0) list[MAX_LOGPROBS] = uint2(largest, as_type<uint>(sum));
  list_slice(row, p.width, group.x, p.slices, k, lists, list, simd_index, lane);
}

// A SIMD-group has a lane for each slice.
INLINE float log_sum(device const uint2* lists, uint slices, uint lane) {
  uint2 own = uint2(0u, 0u);
  if (lane < slices) own = lists[lane * LIST_PAIRS + MAX_LOGPROBS];
  uint largest = simd_max(own.x);
  return log(simd_sum(as_type<float>(own.y) * share_of(own.x, largest)));
}

// The grid is [rows].
kernel void sample_draw(SAMPLE_ARGUMENTS, POSITION) {
  threadgroup uint2 entries[SIMDS];
  threadgroup float sums[SIMDS];
  device const SampleRecord* record = records + group.x;
  uint slices = slice_count(p.width);
  uint worker = simd_index * LANES + lane;
  device const uint* row = (device const uint*)scores + group.x * slices * SLICE_WORDS;
  Stripes own = {row + worker, slices, worker};

  uint2 best = best_of_threads(likeliest(own), entries, simd_index, lane);
  uint token = best.y;
  bool best_is_finite = best.x > rank_of(MINUS_INFINITY) && best.x < rank_of(0x7F800000u);
  if (record->temperature != 0.0f && best_is_finite) {
    Odds odds = {value_of(best.x), record->temperature, record->minP, uint(record->key0), uint(record->key1)};
    uint least = 1;
    if (record->topK > 0 && uint(record->topK) < p.width) {
      least = top_k_edge(own, float(record->topK), best.x, sums, simd_index, lane);
    }
    bool nucleus = record->topP < 1.0f;
    float allowed = 0.0f;
    if (nucleus)
      allowed = record->topP * sum_of_threads(weight_from(own, odds, least), sums, simd_index, lane);
    while (least <= best.x) {
      uint2 drawn = best_of_threads(luckiest(own, odds, least), entries, simd_index, lane);
      if (drawn.x == 0) break;
      token = drawn.y;
      if (!nucleus) break;
      least = row[token / SAMPLE_SLICE * SLICE_WORDS + THREADS + token % SAMPLE_SLICE] + 1;
      if (sum_of_threads(weight_from(own, odds, least), sums, simd_index, lane) < allowed) break;
    }
  }
  device const uint* raw = (device const uint*)logits + group.x * p.width;
  device uint* sampled = out + group.x * SAMPLED_WIDTH;
  if (worker == 0) {
    sampled[SAMPLED_TOKEN] = token;
    sampled[SAMPLED_LOGIT] = raw[token];
  }
  if (record->likeliest == 0 || simd_index != 0) return;
  device const uint2* lists = (device const uint2*)partials + group.x * p.slices * LIST_PAIRS;
  merge_slices(raw, lists, LIST_PAIRS, p.slices, uint(record->likeliest), sampled + SAMPLED_LIKELIEST, lane);
  float sum = log_sum(lists, p.slices, lane);
  if (lane == 0) sampled[SAMPLED_LOG_SUM] = as_type<uint>(sum);
}
