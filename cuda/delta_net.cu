// delta_net: convolution, normalisation and the gated delta rule, for decoding and prefill alike.
//
// Work    The rows of a state matrix are independent. A block takes DELTA_SLICE of them from each of up to
//         three value heads that share a key head, and keeps them in registers: two rows by 16 columns a
//         thread. It prepares BATCH steps' inputs in shared memory, then scans them. The state is loaded,
//         and journalled rows are replayed, before the new inputs exist.
// Bound   Decode: latency, and 128 KB of state a head. Prefill: the scan's 4 operations an entry a step.

#include "common.cuh"

namespace delta_net {

constexpr int HISTORY = CONV_TAPS - 1;
constexpr int BATCH = 16;
constexpr int MAX_HEADS = DELTA_THREADS / 64;
constexpr int SLICES = DELTA_HEAD / DELTA_SLICE;
enum Part { QUERY, KEY, VALUE, PARTS };

struct Batch {
  float vectors[2][BATCH][DELTA_HEAD];  // QUERY and KEY.
  float values[BATCH][MAX_HEADS * DELTA_SLICE];
  float2 gates[BATCH][MAX_HEADS];  // Decay and beta.
};

// A segment's raw inputs in order: HISTORY rows, the rows to replay, then the new rows.
struct Timeline {
  const DeltaNetParams& p;
  SegmentRecord segment;

  MF_DEVICE int convWidth() const { return (2 * p.keyHeads + p.valueHeads) * DELTA_HEAD; }
  MF_DEVICE int firstNew() const { return HISTORY + segment.replay; }

  MF_DEVICE float* journal(int bank, int row) const {
    return p.journal + (size_t(2 * segment.slot + bank) * p.journalRows + row) * p.journalWidth;
  }

  MF_DEVICE float4 channels(int row, int at) const {
    const float* from = row < firstNew()
                            ? journal(segment.bank, row)
                            : p.mixed + size_t(segment.firstRow + row - firstNew()) * p.mixedStride;
    return row < firstNew() && segment.start == 0 ? splat4(0.0f) : load4(from + at);
  }

  MF_DEVICE float gate(int row, int at) const {
    const float* from = row < firstNew()
                            ? journal(segment.bank, row) + convWidth()
                            : p.gates + size_t(segment.firstRow + row - firstNew()) * 2 * p.valueHeads;
    return row < firstNew() && segment.start == 0 ? 0.0f : from[at];
  }
};

// Warp w prepares part w % PARTS for half of a batch, four channels a lane, and the gates of those steps.
struct Preparer {
  static constexpr int SHARE = BATCH * PARTS * 32 / DELTA_THREADS;
  int part, channel, heads, gateHead;
  float4 taps[4];
  float decayRate, decayBias;

  MF_DEVICE Preparer(const DeltaNetParams& p, int firstHead, int heads)
      : part(warpId() % PARTS), heads(heads) {
    const int keyHead = firstHead / (p.valueHeads / p.keyHeads), lane = laneId();
    gateHead = firstHead + min(lane % 4, heads - 1);
    channel = part == VALUE ? (2 * p.keyHeads + firstHead + min(lane / 4, heads - 1)) * DELTA_HEAD +
                                  blockIdx.x % SLICES * DELTA_SLICE + 4 * (lane % 4)
                            : (part * p.keyHeads + keyHead) * DELTA_HEAD + 4 * lane;
#pragma unroll
    for (int i = 0; i < 4; i++) taps[i] = load4(p.conv + CONV_TAPS * (channel + i));
    decayRate = p.decayRate[gateHead];
    decayBias = p.decayBias[gateHead];
  }

  // Step `first + i` goes to entry i of the batch, for each i < count.
  MF_DEVICE void run(const Timeline& timeline, Batch& batch, int first, int count) const {
    const int begin = warpId() / PARTS * SHARE, end = min(begin + SHARE, count), lane = laneId();
    if (begin >= end) return;
    const int gateStep = min(begin + lane / 4, end - 1);
    float a = 0.0f, b = 0.0f;
    if (part == VALUE) {
      a = timeline.gate(HISTORY + first + gateStep, gateHead);
      b = timeline.gate(HISTORY + first + gateStep, timeline.p.valueHeads + gateHead);
    }

    constexpr int AT_ONCE = 4;
    for (int base = begin; base < end; base += AT_ONCE) {
      float4 rows[HISTORY + AT_ONCE];
#pragma unroll
      for (int i = 0; i < HISTORY + AT_ONCE; i++) {
        rows[i] = timeline.channels(first + min(base + i, end + HISTORY - 1), channel);
      }
      if (end - base == 1) {
        convolve(timeline.p, rows, batch, base);
        break;
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) convolve(timeline.p, rows + i, batch, base + i);
    }

    if (part == VALUE && lane % 4 < heads) {
      const float x = a + decayBias, softplus = fmaxf(x, 0.0f) + log1pf(__expf(-fabsf(x)));
      batch.gates[begin + lane / 4][lane % 4] = {expf(decayRate * softplus), sigmoid(b)};
    }
  }

  MF_DEVICE void convolve(const DeltaNetParams& p, const float4* m, Batch& batch, int entry) const {
    const float4 c = silu(float4{
        dot4(taps[0], {m[0].x, m[1].x, m[2].x, m[3].x}), dot4(taps[1], {m[0].y, m[1].y, m[2].y, m[3].y}),
        dot4(taps[2], {m[0].z, m[1].z, m[2].z, m[3].z}), dot4(taps[3], {m[0].w, m[1].w, m[2].w, m[3].w})});
    const float length = sumLanes(dot4(c, c)) + p.lengthEpsilon;
    const float factor = part == VALUE ? 1.0f : rsqrtf(part == QUERY ? length * DELTA_HEAD : length);
    float* to = part == VALUE ? batch.values[entry] : batch.vectors[part][entry];
    if (part != VALUE || laneId() < 4 * heads) store4(to + 4 * laneId(), c * factor);
  }
};

// Two rows of one head's matrix. Lane j of the eight that share them has columns 4 j + 32 i and the next
// three.
struct Rows {
  float4 s[2][4];

  MF_DEVICE static int columnAt(int i) { return 4 * (laneId() % 8) + 32 * i; }

  MF_DEVICE float dot(int row, const float4 (&v)[4]) const {
    return sumLanes<8>(dot4(s[row][1], v[1], dot4(s[row][0], v[0])) +
                       dot4(s[row][3], v[3], dot4(s[row][2], v[2])));
  }

  // Folds in one entry of the batch, and returns the two outputs.
  MF_DEVICE float2 advance(const Batch& batch, int entry) {
    const int pair = threadIdx.x / 8;
    float4 q[4], k[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      k[i] = load4(batch.vectors[KEY][entry] + columnAt(i));
      q[i] = load4(batch.vectors[QUERY][entry] + columnAt(i));
    }
    const auto [decay, beta] = batch.gates[entry][2 * pair / DELTA_SLICE];
    const float2 v = reinterpret_cast<const float2*>(batch.values[entry])[pair];
    const float delta[2] = {beta * fmaf(-decay, dot(0, k), v.x), beta * fmaf(-decay, dot(1, k), v.y)};
#pragma unroll
    for (int i = 0; i < 8; i++) s[i / 4][i % 4] = fma4(k[i % 4], delta[i / 4], s[i / 4][i % 4] * decay);
    return {dot(0, q), dot(1, q)};
  }
};

// Copies this block's share of what the next pass needs into the other journal.
MF_DEVICE void writeJournal(const Timeline& timeline) {
  const SegmentRecord& segment = timeline.segment;
  const int first = segment.replay + segment.commit, rows = HISTORY + segment.rows - segment.commit;
  const int quads = timeline.p.journalWidth / 4, gates = 2 * timeline.p.valueHeads;
  // The last warps, which have nothing to prepare in a short pass.
  constexpr int THREADS = DELTA_THREADS / 2;
  if (threadIdx.x < THREADS) return;
  for (int i = blockIdx.x * THREADS + threadIdx.x - THREADS; i < rows * quads; i += gridDim.x * THREADS) {
    const int row = i / quads, at = 4 * (i % quads), gate = at - timeline.convWidth();
    const auto gateAt = [&](int j) { return gate + j < gates ? timeline.gate(first + row, gate + j) : 0.0f; };
    store4(
        timeline.journal(1 - segment.bank, row) + at,
        gate < 0 ? timeline.channels(first + row, at) : float4{gateAt(0), gateAt(1), gateAt(2), gateAt(3)});
  }
}

__global__ void __maxnreg__(112) kernel(const __grid_constant__ DeltaNetParams p) {
  __shared__ Batch batch;
  startNext();
  const Timeline timeline{p, p.segments[blockIdx.y]};
  const SegmentRecord& segment = timeline.segment;
  if (segment.rows == 0) return;

  const int heads = p.valueHeads * SLICES / gridDim.x, firstHead = blockIdx.x / SLICES * heads;
  const bool scans = warpId() < 2 * heads;
  const int localRow = threadIdx.x / 8 * 2;
  const int valueRow = (firstHead + localRow / DELTA_SLICE) * DELTA_HEAD + blockIdx.x % SLICES * DELTA_SLICE +
                       localRow % DELTA_SLICE;
  const int width = p.valueHeads * DELTA_HEAD;
  float* stored = p.matrices + (size_t(segment.slot) * width + valueRow) * DELTA_HEAD;
  const auto storedAt = [&](int i) { return stored + i / 4 * DELTA_HEAD + Rows::columnAt(i % 4); };

  Rows rows;
  const bool loads = scans && segment.start != segment.replay;
#pragma unroll
  for (int i = 0; i < 8; i++) rows.s[i / 4][i % 4] = loads ? load4(storedAt(i)) : splat4(0.0f);
  const Preparer preparer(p, firstHead, heads);
  for (int row = 0; row < HISTORY; row++) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(timeline.journal(segment.bank, segment.replay + row) +
                                                  preparer.channel));
  }

  // Steps are counted from the first replayed row. A batch ends where something else has to happen.
  const int settled = segment.replay + segment.commit, steps = segment.replay + segment.rows;
  for (int first = 0;;) {
    if (first == segment.replay) {
      awaitInputs();
      writeJournal(timeline);
    }
    if (first == settled && first > 0 && scans) {
#pragma unroll
      for (int i = 0; i < 8; i++) store4(storedAt(i), rows.s[i / 4][i % 4]);
    }
    if (first == steps) break;
    const int end = min(first + BATCH, first < segment.replay ? segment.replay
                                       : first < settled      ? settled
                                                              : steps);
    if (first > 0) __syncthreads();
    preparer.run(timeline, batch, first, end - first);
    __syncthreads();
    if (scans) {
      const bool emits = first >= segment.replay && laneId() % 8 == 0;
      float* out = p.out + (ptrdiff_t(segment.firstRow) + first - segment.replay) * width + valueRow;
#pragma unroll 2
      for (int entry = 0; entry < end - first; entry++, out += width) {
        const float2 o = rows.advance(batch, entry);
        if (emits) *reinterpret_cast<float2*>(out) = o;
      }
    }
    first = end;
  }
}

MF_KERNEL("delta_net", kernel);

}  // namespace delta_net
