// delta_net: convolution, normalisation and the gated delta rule, for decoding and prefill alike.
//
// Work    The rows of a state matrix are independent. A block takes DELTA_SLICE of them from each of up to
//         three value heads that share a key head. Four warps keep them in registers, 16 columns of a row
//         of each head a thread, and scan a batch of steps while three more prepare the next batch in shared
//         memory. The state is loaded, and journalled rows are replayed, before the new inputs exist.
// Bound   Decode: latency, and 128 KB of state a head. Prefill: the scan's 4 operations an entry a step.

#include "common.cuh"

namespace delta_net {

constexpr int HISTORY = CONV_TAPS - 1;
constexpr int BATCH = 8;
constexpr int MAX_HEADS = 3;
constexpr int SCANNERS = 8 * DELTA_SLICE;
constexpr int SLICES = DELTA_HEAD / DELTA_SLICE;
enum Part { QUERY, KEY, VALUE, PARTS };
static_assert(DELTA_THREADS == SCANNERS + 32 * PARTS);

struct Batch {
  float vectors[2][BATCH][DELTA_HEAD];  // QUERY and KEY.
  float values[BATCH][MAX_HEADS * DELTA_SLICE];
  float2 gates[BATCH][MAX_HEADS];  // Decay and beta.
};

// Passed once a batch: it is ready, and the one before it has been scanned.
MF_DEVICE void handOver() { asm volatile("barrier.sync 1, %0;" ::"n"(int(DELTA_THREADS)) : "memory"); }

// One place in every row of a Timeline.
struct Column {
  const float *old, *fresh;
  int oldStride, freshStride;
  int firstStored, firstNew;  // Rows before a sequence's start are zero.

  template <typename T>
  MF_DEVICE T at(int row, int offset = 0) const {
    const bool isOld = row < firstNew;
    const float* from = (isOld ? old : fresh) + (row * (isOld ? oldStride : freshStride) + offset);
    return row < firstStored ? T{} : *reinterpret_cast<const T*>(from);
  }
};

// A segment's raw inputs in order: HISTORY rows, the rows to replay, then the new rows. Step i reads rows i
// to i + HISTORY.
struct Timeline {
  const DeltaNetParams& p;
  SegmentRecord segment;

  MF_DEVICE int convWidth() const { return (2 * p.keyHeads + p.valueHeads) * DELTA_HEAD; }
  MF_DEVICE int firstNew() const { return HISTORY + segment.replay; }
  MF_DEVICE int steps() const { return segment.replay + segment.rows; }
  MF_DEVICE int settled() const { return segment.replay + segment.commit; }
  MF_DEVICE int heads() const { return p.valueHeads * SLICES / gridDim.x; }
  MF_DEVICE int firstHead() const { return blockIdx.x / SLICES * heads(); }

  // A batch ends where the new rows begin, and where the state is stored.
  MF_DEVICE int batchFrom(int first) const {
    return min(BATCH, (first < segment.replay ? segment.replay
                       : first < settled()    ? settled()
                                              : steps()) -
                          first);
  }

  MF_DEVICE float* journal(int bank, int row) const {
    return p.journal + (size_t(2 * segment.slot + bank) * p.journalRows + row) * p.journalWidth;
  }

  MF_DEVICE Column channel(int at) const { return columnOf(at, p.qkv + at, p.qkvStride); }
  MF_DEVICE Column gate(int at) const { return columnOf(convWidth() + at, p.gates + at, 2 * p.valueHeads); }

  MF_DEVICE Column columnOf(int at, const float* fresh, int stride) const {
    return {journal(segment.bank, 0) + at,
            fresh + ptrdiff_t(segment.firstRow - firstNew()) * stride,
            int(p.journalWidth),
            stride,
            segment.start == 0 ? firstNew() : 0,
            firstNew()};
  }
};

// One warp for each Part, four channels a lane. The VALUE warp also makes the gates, a (step, head) a lane.
struct Preparer {
  const Timeline& timeline;
  int part;
  Column channels, gates;
  float4 taps[4];
  float decayRate, decayBias;

  MF_DEVICE Preparer(const Timeline& timeline, int part) : timeline(timeline), part(part) {
    const DeltaNetParams& p = timeline.p;
    const int firstHead = timeline.firstHead(), lastHead = firstHead + timeline.heads() - 1, lane = laneId();
    const int gateHead = min(firstHead + lane % 4, lastHead);
    const int channel =
        part == VALUE ? (2 * p.keyHeads + min(firstHead + lane / 4, lastHead)) * DELTA_HEAD +
                            blockIdx.x % SLICES * DELTA_SLICE + 4 * (lane % 4)
                      : (part * p.keyHeads + firstHead / (p.valueHeads / p.keyHeads)) * DELTA_HEAD + 4 * lane;
#pragma unroll
    for (int i = 0; i < 4; i++) taps[i] = load4(p.conv + CONV_TAPS * (channel + i));
    channels = timeline.channel(channel);
    gates = timeline.gate(gateHead);
    decayRate = p.decayRate[gateHead];
    decayBias = p.decayBias[gateHead];
#pragma unroll
    for (int i = 0; i < HISTORY; i++)
      prefetch(channels.old + (timeline.segment.replay + i) * channels.oldStride);
  }

  MF_DEVICE void run(Batch (&batches)[2]) const {
    for (int first = 0, turn = 0; first < timeline.steps(); turn ^= 1) {
      const int count = timeline.batchFrom(first);
      if (first == timeline.segment.replay) awaitInputs();
      if (count == 1) {
        prepare<1>(batches[turn], first, count);
      } else {
        prepare<BATCH>(batches[turn], first, count);
      }
      handOver();
      first += count;
    }
  }

  template <int STEPS>
  MF_DEVICE void prepare(Batch& batch, int first, int count) const {
    const int lane = laneId(), gateRow = HISTORY + first + min(lane / 4, count - 1);
    const float a = gates.at<float>(gateRow), b = gates.at<float>(gateRow, timeline.p.valueHeads);
    float4 rows[HISTORY + STEPS];
#pragma unroll
    for (int i = 0; i < HISTORY + STEPS; i++)
      rows[i] = channels.at<float4>(first + min(i, HISTORY + count - 1));

    float lengths[STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
      const float4* m = rows + i;
      rows[i] = silu(float4{
          dot4(taps[0], {m[0].x, m[1].x, m[2].x, m[3].x}), dot4(taps[1], {m[0].y, m[1].y, m[2].y, m[3].y}),
          dot4(taps[2], {m[0].z, m[1].z, m[2].z, m[3].z}), dot4(taps[3], {m[0].w, m[1].w, m[2].w, m[3].w})});
      lengths[i] = dot4(rows[i], rows[i]);
    }
    if (part != VALUE) {
      sumEachOverLanes<32>(lengths);
#pragma unroll
      for (int i = 0; i < STEPS; i++) {
        const float length = (lengths[i] + timeline.p.lengthEpsilon) * (part == QUERY ? DELTA_HEAD : 1);
        store4(batch.vectors[part][i] + 4 * lane, rows[i] * rsqrtf(length));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
      if (lane < 4 * MAX_HEADS) store4(batch.values[i] + 4 * lane, rows[i]);
    }
    const float x = a + decayBias, softplus = fmaxf(x, 0.0f) + log1pf(__expf(-fabsf(x)));
    if (lane % 4 < MAX_HEADS) batch.gates[lane / 4][lane % 4] = {expf(decayRate * softplus), sigmoid(b)};
  }
};

// One row of each head's matrix. Lane j of the eight that share them has four columns from each 4 j + 32 i.
struct Rows {
  float4 s[MAX_HEADS][4];

  MF_DEVICE static int columnAt(int i) { return 4 * (threadIdx.x % 8) + 32 * i; }

  // This lane's share of a row's matmul with one of the batch's vectors.
  MF_DEVICE float dot(int head, const float4 (&v)[4]) const {
    return dot4(s[head][1], v[1], dot4(s[head][0], v[0])) + dot4(s[head][3], v[3], dot4(s[head][2], v[2]));
  }

  // Folds in `count` steps. Lane j of the eight gets the outputs of step j. A step's outputs are summed along
  // with the next step's matmuls, so each step waits for one round of shuffles. The loop is not unrolled,
  // because the instruction cache would then set its pace.
  MF_DEVICE void scan(const Batch& batch, int count, float (&outputs)[MAX_HEADS]) {
    static_assert(BATCH == 8);
    const int lane = threadIdx.x % 8;
    float shares[MAX_HEADS] = {};
    float4 k[4], q[4];
#pragma unroll
    for (int i = 0; i < 4; i++) k[i] = load4(batch.vectors[KEY][0] + columnAt(i));
#pragma unroll 1
    for (int step = 0; step < count; step++) {
      float sums[2 * MAX_HEADS];
#pragma unroll
      for (int head = 0; head < MAX_HEADS; head++)
        sums[head] = dot(head, k), sums[MAX_HEADS + head] = shares[head];
      sumEachOverLanes<8>(sums);
#pragma unroll
      for (int i = 0; i < 4; i++) q[i] = load4(batch.vectors[QUERY][step] + columnAt(i));
#pragma unroll
      for (int head = 0; head < MAX_HEADS; head++) {
        const auto [decay, beta] = batch.gates[step][head];
        const float delta =
            beta * fmaf(-decay, sums[head], batch.values[step][head * DELTA_SLICE + threadIdx.x / 8]);
#pragma unroll
        for (int i = 0; i < 4; i++) s[head][i] = fma4(k[i], delta, s[head][i] * decay);
        if (lane == step - 1) outputs[head] = sums[MAX_HEADS + head];
      }
#pragma unroll
      for (int i = 0; i < 4; i++) k[i] = load4(batch.vectors[KEY][(step + 1) % BATCH] + columnAt(i));
#pragma unroll
      for (int head = 0; head < MAX_HEADS; head++) shares[head] = dot(head, q);
    }
    sumEachOverLanes<8>(shares);
#pragma unroll
    for (int head = 0; head < MAX_HEADS; head++) {
      if (lane == count - 1) outputs[head] = shares[head];
    }
  }
};

// Copies this block's share of what the next pass needs into the other journal, one channel a thread.
MF_DEVICE void writeJournal(const Timeline& timeline) {
  const SegmentRecord& segment = timeline.segment;
  const int first = timeline.settled(), rows = HISTORY + segment.rows - segment.commit;
  const int channels = timeline.convWidth();
  for (int at = blockIdx.x * SCANNERS + threadIdx.x; at < channels + 2 * timeline.p.valueHeads;
       at += gridDim.x * SCANNERS) {
    const Column from = at < channels ? timeline.channel(at) : timeline.gate(at - channels);
    float* to = timeline.journal(1 - segment.bank, 0) + at;
    constexpr int AT_ONCE = 4;
    for (int row = 0; row < rows; row += AT_ONCE) {
      float values[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) values[i] = from.at<float>(first + min(row + i, rows - 1));
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        if (row + i < rows) to[(row + i) * from.oldStride] = values[i];
      }
    }
  }
}

MF_DEVICE void scan(const Timeline& timeline, const Batch* batches) {
  const DeltaNetParams& p = timeline.p;
  const SegmentRecord& segment = timeline.segment;
  // With fewer than MAX_HEADS heads, the spare rows are scanned too, but touch no global memory.
  const int heads = timeline.heads(), width = p.valueHeads * DELTA_HEAD;
  const int valueRow =
      timeline.firstHead() * DELTA_HEAD + blockIdx.x % SLICES * DELTA_SLICE + threadIdx.x / 8;
  float* stored = p.matrices + (size_t(segment.slot) * width + valueRow) * DELTA_HEAD + Rows::columnAt(0);
  const auto storedAt = [&](int i) { return stored + i / 4 * DELTA_HEAD * DELTA_HEAD + i % 4 * 32; };
  float* out =
      p.out + (ptrdiff_t(segment.firstRow) + int(threadIdx.x % 8) - segment.replay) * width + valueRow;

  Rows rows;
#pragma unroll
  for (int i = 0; i < 4 * MAX_HEADS; i++) {
    rows.s[i / 4][i % 4] =
        i / 4 < heads && segment.start != segment.replay ? load4(storedAt(i)) : splat4(0.0f);
  }
  for (int first = 0, turn = 0;; turn ^= 1) {
    if (first == segment.replay) {
      awaitInputs();
      writeJournal(timeline);
    }
    if (first == timeline.settled() && first > 0) {
#pragma unroll
      for (int i = 0; i < 4 * MAX_HEADS; i++) {
        if (i / 4 < heads) store4(storedAt(i), rows.s[i / 4][i % 4]);
      }
    }
    if (first == timeline.steps()) return;
    const int count = timeline.batchFrom(first);
    handOver();
    float outputs[MAX_HEADS] = {};
    rows.scan(batches[turn], count, outputs);
#pragma unroll
    for (int head = 0; head < MAX_HEADS; head++) {
      if (head < heads && first >= segment.replay && threadIdx.x % 8 < count)
        out[first * width + head * DELTA_HEAD] = outputs[head];
    }
    first += count;
  }
}

// Few enough registers to wait on a multiprocessor beside a decode matmul.
__global__ void __maxnreg__(128) kernel(const __grid_constant__ DeltaNetParams p) {
  __shared__ Batch batches[2];
  startNext();
  const Timeline timeline{p, p.segments[blockIdx.y]};
  if (timeline.segment.rows == 0) return leaveIdle();
  const int part = warpId() - SCANNERS / 32;
  if (part >= 0) {
    Preparer(timeline, part).run(batches);
  } else {
    scan(timeline, pinned(batches));
  }
}

MF_KERNEL("delta_net", kernel);

}  // namespace delta_net
