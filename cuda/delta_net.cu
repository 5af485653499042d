// delta_net: convolution, normalisation and the gated delta rule, for decoding.
//
// Work    The rows of a state matrix are independent. A block takes DELTA_SLICE of them from each of up to
//         three value heads that share a key head. Four warps keep them in registers, 16 columns of a row
//         of each head a thread, and scan a batch of steps while three more prepare the next batch in shared
//         memory. The state is loaded, and journalled rows are replayed, before the new inputs exist.
// Bound   Latency, and 128 KB of state a head.

#include "delta_net.cuh"

namespace delta_net {

static_assert(DELTA_THREADS == SCANNERS + 32 * PARTS);

struct Batch {
  float vectors[2][BATCH][DELTA_HEAD];  // QUERY and KEY.
  float values[BATCH][MAX_HEADS * DELTA_SLICE];
  float2 gates[BATCH][MAX_HEADS];  // Decay and beta.
};

// Passed once a batch: it is ready, and the one before it has been scanned.
MF_DEVICE void handOver() { asm volatile("barrier.sync 1, %0;" ::"n"(int(DELTA_THREADS)) : "memory"); }

// One warp for each Part, four channels a lane. The VALUE warp also makes the gates, a (step, head) a lane.
struct Preparer {
  const Timeline& timeline;
  int part;
  Column channels, gates;
  float4 taps[4];
  float decayRate, decayBias;

  MF_DEVICE Preparer(const Timeline& timeline, int part) : timeline(timeline), part(part) {
    const DeltaScanParams& p = timeline.p;
    const int lane = laneId(), gateHead = headOf(timeline, lane % 4);
    const int channel = part == VALUE ? valueChannelOf(timeline, lane)
                                      : (part * p.keyHeads + timeline.keyHead()) * DELTA_HEAD + 4 * lane;
    loadTaps(taps, p, channel);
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
      const int count = timeline.batchFrom(first, BATCH);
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
    float4 rows[STEPS];
    convolve(rows, channels, taps, first, count);
    if (part != VALUE) {
      normalise(rows, part, timeline.p.lengthEpsilon);
#pragma unroll
      for (int i = 0; i < STEPS; i++) store4(batch.vectors[part][i] + 4 * lane, rows[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
      if (lane < 4 * MAX_HEADS) store4(batch.values[i] + 4 * lane, rows[i]);
    }
    if (lane % 4 < MAX_HEADS) batch.gates[lane / 4][lane % 4] = gatesOf(a + decayBias, b, decayRate);
  }
};

// One row of each head's matrix, which eight neighbouring lanes share.
struct Rows {
  float4 s[MAX_HEADS][4];

  MF_DEVICE static int columnAt(int i) { return 4 * (threadIdx.x % 8) + 32 * i; }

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
        sums[head] = shareOfDot(s[head], k), sums[MAX_HEADS + head] = shares[head];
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
      for (int head = 0; head < MAX_HEADS; head++) shares[head] = shareOfDot(s[head], q);
    }
    sumEachOverLanes<8>(shares);
#pragma unroll
    for (int head = 0; head < MAX_HEADS; head++) {
      if (lane == count - 1) outputs[head] = shares[head];
    }
  }
};

MF_DEVICE void scanBatches(const Timeline& timeline, const Batch* batches) {
  const DeltaScanParams& p = timeline.p;
  const SegmentRecord& segment = timeline.segment;
  const int heads = timeline.heads(), width = p.valueHeads * DELTA_HEAD;
  const int valueRow =
      timeline.firstHead() * DELTA_HEAD + blockIdx.x % SLICES * DELTA_SLICE + threadIdx.x / 8;
  const StoredRows stored(timeline, threadIdx.x / 8, Rows::columnAt(0));
  float* out =
      p.out + (ptrdiff_t(segment.firstRow) + int(threadIdx.x % 8) - segment.replay) * width + valueRow;

  Rows rows;
  stored.load(rows.s);
  for (int first = 0, turn = 0;; turn ^= 1) {
    if (first == segment.replay) {
      awaitInputs();
      writeJournal(timeline, blockIdx.x, gridDim.x);
    }
    if (first == timeline.settled() && first > 0) stored.store(rows.s);
    if (first == timeline.steps()) return;
    const int count = timeline.batchFrom(first, BATCH);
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
__global__ void __maxnreg__(128) kernel(const __grid_constant__ DeltaScanParams p) {
  __shared__ Batch batches[2];
  startNext();
  const Timeline timeline{p, p.segments[blockIdx.y]};
  if (timeline.segment.rows == 0) return leaveIdle();
  const int part = warpId() - SCANNERS / 32;
  if (part >= 0) {
    Preparer(timeline, part).run(batches);
  } else {
    scanBatches(timeline, pinned(batches));
  }
}

MF_KERNEL("delta_net", kernel);

}  // namespace delta_net
