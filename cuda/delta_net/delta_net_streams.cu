// delta_net_streams: the delta net for decoding many sequences, with the bits of delta_net.cu.
//
// Work    A block takes one value head of one segment after another, and keeps its whole matrix in registers.
//         Meanwhile the next matrix and the raw inputs of the next batch of steps are copied to shared
//         memory. The warps share a batch's vectors to prepare. A replayed step needs no query, and has no
//         output.
// Bound   Memory bandwidth: 64 KB read for each head, and as much written if the pass stores its state
//         (src/graph/settling.ts).

#include "../pipeline.cuh"
#include "delta_scanner.cuh"

namespace delta_net_streams {

using namespace delta_net;

constexpr int THREADS = DELTA_STREAM_THREADS, WARPS = THREADS / 32, STEPS = 8, ROWS = 4;
static_assert(THREADS / 8 * ROWS == DELTA_HEAD);

struct Memory {
  float4 matrix[DELTA_HEAD * DELTA_HEAD / 4];
  float4 taps[PARTS][4][32];
  float raw[HISTORY + STEPS][PARTS][DELTA_HEAD];
  float prepared[STEPS][PARTS][DELTA_HEAD];
  float2 gates[STEPS];  // Decay and beta.
};
static_assert(sizeof(Memory) == DELTA_STREAM_BYTES);

// a / b for a below 2^20, in a sixth of the instructions.
MF_DEVICE int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// The steps from `first` of one value head of one segment.
struct Batch {
  const DeltaScanParams* p;
  int segment, head, first;

  // Heads are numbered through all the segments, and a block takes every gridDim.x-th.
  MF_DEVICE static Batch from(const DeltaScanParams& p, uint32_t at) {
    const auto segmentOf = [&] { return quotient(at, p.valueHeads); };
    while (segmentOf() < p.segmentCount && p.segments[segmentOf()].rows == 0) at += gridDim.x;
    return {&p, segmentOf(), int(at - segmentOf() * p.valueHeads), 0};
  }

  MF_DEVICE Batch next() const {
    if (first + STEPS < timeline().steps()) return {p, segment, head, first + STEPS};
    return from(*p, segment * p->valueHeads + head + gridDim.x);
  }

  MF_DEVICE bool exists() const { return segment < p->segmentCount; }
  MF_DEVICE Timeline timeline() const { return {*p, p->segments[segment]}; }
  MF_DEVICE int count() const { return min(STEPS, timeline().steps() - first); }
  MF_DEVICE bool loadsMatrix() const {
    return exists() && first == 0 && p->segments[segment].start != p->segments[segment].replay;
  }

  MF_DEVICE float4* matrix() const {
    const size_t index = size_t(p->segments[segment].slot) * p->valueHeads + head;
    return reinterpret_cast<float4*>(p->matrices + index * DELTA_HEAD * DELTA_HEAD);
  }

  MF_DEVICE int keyHead() const { return quotient(head * p->keyHeads, p->valueHeads); }

  // The first of the calling lane's four.
  MF_DEVICE int channel(int part) const {
    return (part * p->keyHeads + (part == VALUE ? head : keyHead())) * DELTA_HEAD + 4 * laneId();
  }
};

MF_DEVICE void fetchMatrix(const Batch& batch, Memory& memory, FillBarrier& filled) {
  if (warpId() != WARPS - 1 || !batch.loadsMatrix() || !isFiller()) return;
  fenceCopies();
  filled.copy<true>(memory.matrix, batch.matrix(), sizeof(memory.matrix));
  filled.arriveExpecting(sizeof(memory.matrix));
}

// What a step's gates are made of. The last warp has them, with a step in each lane.
struct RawGates {
  float a, b, decayRate, decayBias;
};

MF_DEVICE RawGates fetchInputs(const Batch& batch, Memory& memory) {
  const DeltaScanParams& p = *batch.p;
  const Timeline timeline = batch.timeline();
  const int count = batch.count(), warp = warpId();
  const int channels[PARTS] = {batch.channel(QUERY), batch.channel(KEY), batch.channel(VALUE)};
  const Column rows = timeline.channel(0);
#pragma unroll 1
  for (int i = warp, row = batch.first + i; i < HISTORY + count; i += WARPS, row += WARPS) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if (part == QUERY && row < timeline.segment.replay) continue;
      copy16(&memory.raw[i][part][4 * laneId()], rows.address(row) + channels[part], row >= rows.firstStored);
    }
  }
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    if (warp >= WARPS - 4)
      copy16(&memory.taps[part][warp % 4][laneId()], p.conv + CONV_TAPS * (channels[part] + warp % 4));
  }
  if (warp != WARPS - 1) return {};
  const Column gates = timeline.gate(batch.head);
  const int row = HISTORY + batch.first + min(laneId(), count - 1);
  return {gates.at<float>(row), gates.at<float>(row, p.valueHeads), p.decayRate[batch.head],
          p.decayBias[batch.head]};
}

// Copies what the next pass needs of the batch into the journal. A key head's first value head copies for it.
MF_DEVICE void journal(const Batch& batch, const Memory& memory, const RawGates& gates) {
  const DeltaScanParams& p = *batch.p;
  const Timeline timeline = batch.timeline();
  const int skipped = timeline.firstCopied() - batch.first, rows = HISTORY + batch.count();
  const auto rowAt = [&](int i) { return timeline.firstCopy() + (i - skipped) * p.journalWidth; };
#pragma unroll 1
  for (int i = max(skipped, 0) + WARPS - 1 - warpId(); i < rows; i += WARPS) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if (part != VALUE && batch.head * p.keyHeads != batch.keyHead() * p.valueHeads) continue;
      store4(rowAt(i) + batch.channel(part), load4(&memory.raw[i][part][4 * laneId()]));
    }
  }
  const int own = HISTORY + laneId();
  if (warpId() != WARPS - 1 || own < skipped || own >= rows) return;
  float* to = rowAt(own) + timeline.convWidth() + batch.head;
  to[0] = gates.a, to[p.valueHeads] = gates.b;
}

MF_DEVICE void prepare(const Batch& batch, Memory& memory, const RawGates& gates) {
  const int lane = laneId(), count = batch.count();
  const int replayed = max(0, min(count, batch.timeline().segment.replay - batch.first));
  // Each step's key and value, and then the new steps' queries.
#pragma unroll 1
  for (int task = warpId(); task < 3 * count - replayed; task += WARPS) {
    const int part = task < 2 * count ? KEY + task % 2 : QUERY;
    const int step = task < 2 * count ? task / 2 : task - 2 * count + replayed;
    const float* raw = &memory.raw[step][part][4 * lane];
    const auto& each = memory.taps[part];
    const float4 taps[4] = {each[0][lane], each[1][lane], each[2][lane], each[3][lane]};
    float4 row[1];
    convolve(row, Column{raw, raw, 0, PARTS * DELTA_HEAD, 0, 0}, taps, 0, 1);
    if (part != VALUE) normalise(row, part, batch.p->lengthEpsilon);
    store4(&memory.prepared[step][part][4 * lane], part == VALUE ? row[0] : swapPairs(row[0]));
  }
  if (warpId() == WARPS - 1 && lane < count)
    memory.gates[lane] = gatesOf(gates.a + gates.decayBias, gates.b, gates.decayRate);
}

// Eight neighbouring lanes share ROWS rows of the matrix.
struct State {
  float4 s[ROWS][4];

  MF_DEVICE static int firstRow() { return threadIdx.x / 8 * ROWS; }
  MF_DEVICE static int firstColumn() { return threadIdx.x % 8 * 4; }

  // Visits each of the lane's quads, with its index in a matrix.
  template <typename Visit>
  MF_DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * ROWS; i++)
      visit(s[i / 4][i % 4], (firstRow() * DELTA_HEAD + firstColumn()) / 4 + 8 * i);
  }

  MF_DEVICE void dots(float (&sums)[ROWS], float4 (&v)[4], const float* from) const {
    Scanner::load(v, from + firstColumn());
#pragma unroll
    for (int row = 0; row < ROWS; row++) sums[row] = shareOfDot(s[row], v);
    sumEachOverLanes<8>(sums);
  }

  MF_DEVICE void advance(const Memory& memory, int step) {
    const float2 gates = memory.gates[step];
    const float4 v = load4(memory.prepared[step][VALUE] + firstRow());
    const float values[ROWS] = {v.x, v.y, v.z, v.w};
    float sums[ROWS];
    float4 k[4];
    dots(sums, k, memory.prepared[step][KEY]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) update(s[row], k, gates, sums[row], values[row]);
  }

  MF_DEVICE float4 output(const Memory& memory, int step) const {
    float sums[ROWS];
    float4 q[4];
    dots(sums, q, memory.prepared[step][QUERY]);
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  MF_DEVICE void scan(const Batch& batch, const Memory& memory) {
    const SegmentRecord segment = batch.timeline().segment;
    float4* stored = batch.matrix();
#pragma unroll 1
    for (int step = 0, count = batch.count(); step < count; step++) {
      const int row = batch.first + step - segment.replay;
      advance(memory, step);
      if (row + 1 == segment.commit) each([&](float4 quad, int at) { __stcs(stored + at, quad); });
      if (row < 0) continue;
      const float4 out = output(memory, step);
      const size_t head = size_t(segment.firstRow + row) * batch.p->valueHeads + batch.head;
      if (firstColumn() == 0) store4(batch.p->out + head * DELTA_HEAD + firstRow(), out);
    }
  }
};

__global__ void __launch_bounds__(THREADS, 2) kernel(const __grid_constant__ DeltaScanParams p) {
  extern __shared__ __align__(128) char bytes[];
  __shared__ FillBarrier filled[1];
  Memory& memory = *reinterpret_cast<Memory*>(bytes);
  startNext();
  Batch batch = Batch::from(p, blockIdx.x);
  if (!batch.exists()) return leaveIdle();
  FillBarrier::initEach(filled, 1);
  fetchMatrix(batch, memory, filled[0]);
  awaitInputs();
  RawGates gates = fetchInputs(batch, memory);
  State state;
  uint32_t parity = 0;
#pragma unroll 1
  while (batch.exists()) {
    const Batch next = batch.next();
    if (batch.loadsMatrix()) {
      filled[0].wait(parity);
      parity ^= 1;
      state.each([&](float4& quad, int at) { quad = memory.matrix[at]; });
    } else if (batch.first == 0) {
      state = {};
    }
    awaitAllCopies();
    __syncthreads();
    fetchMatrix(next, memory, filled[0]);
    prepare(batch, memory, gates);
    journal(batch, memory, gates);
    __syncthreads();
    if (next.exists()) gates = fetchInputs(next, memory);
    state.scan(batch, memory);
    batch = next;
  }
}

MF_KERNEL("delta_net_streams", kernel);

}  // namespace delta_net_streams
