// delta_net_prefill: the delta net for many rows, with the bits of delta_net.cu.
//
// prepare Convolves and normalises all queries and keys at once, a warp for each head and BATCH steps, since
//         several blocks of the scan need each. It also writes the journal.
// scan    Blocks divide the state as in delta_net.cu. Four warps do nothing but the recurrence. Four more
//         fill two stages of shared memory in turn, and add up the shares of the outputs that are left there.
// Bound   The scan's 4 operations an entry a step. A chunked form on the tensor cores would be faster, but
//         its rounding would depend on where a prompt was cut.

#include "delta_net.cuh"
#include "pipeline.cuh"

namespace delta_net_prefill {

using namespace delta_net;

constexpr int STAGE_STEPS = 16, WARPS = SCANNERS / 32;

// One step of a key head: QUERY and KEY.
using Vectors = float[2][DELTA_HEAD];

// Vectors are stored with neighbouring entries swapped. An entry then lands in the other bank of registers
// from the state's entry that it meets, and the two can be read in one cycle.
MF_DEVICE float4 swapPairs(float4 v) { return {v.y, v.x, v.w, v.z}; }

// Each segment has room for its replayed rows too.
MF_DEVICE Vectors* vectorsOf(const Timeline& timeline, int segment, int keyHead) {
  const DeltaScanParams& p = timeline.p;
  return static_cast<Vectors*>(p.vectors) + keyHead * p.capacity + segment * p.journalRows +
         timeline.segment.firstRow;
}

__global__ void __launch_bounds__(SCANNERS) prepare(const __grid_constant__ DeltaScanParams p) {
  startNext();
  const Timeline timeline{p, p.segments[blockIdx.z]};
  const int first = blockIdx.y * BATCH, count = min(BATCH, timeline.steps() - first);
  if (timeline.segment.rows == 0 || count <= 0) return leaveIdle();
  // The query heads come before the key heads. A spare warp repeats the last.
  const int unit = min(blockIdx.x * WARPS + warpId(), 2 * p.keyHeads - 1), part = unit / p.keyHeads;
  const int channel = unit * DELTA_HEAD + 4 * laneId();
  float4 taps[4], rows[BATCH];
  loadTaps(taps, p, channel);
  awaitInputs();
  convolve(rows, timeline.channel(channel), taps, first, count);
  normalise(rows, part, p.lengthEpsilon);
  Vectors* to = vectorsOf(timeline, blockIdx.z, unit % p.keyHeads) + first;
#pragma unroll
  for (int i = 0; i < BATCH; i++) {
    if (i < count) store4(to[i][part] + 4 * laneId(), swapPairs(rows[i]));
  }
  writeJournal(timeline, blockIdx.y * gridDim.x + blockIdx.x,
               (timeline.steps() + BATCH - 1) / BATCH * gridDim.x);
}

struct Stage {
  Vectors vectors[STAGE_STEPS];
  float2 gates[STAGE_STEPS][MAX_HEADS + 1];  // Decay and beta.
  float values[STAGE_STEPS][MAX_HEADS][DELTA_SLICE];
  // The eight shares of each output. Those of step i are at i + 1.
  float shares[STAGE_STEPS + 1][MAX_HEADS][DELTA_SLICE][8];
};
static_assert(sizeof(Stage) == DELTA_STAGE_BYTES);

// Threads take the values of two steps each, or in the last warp their gates, and that warp copies the
// vectors.
MF_DEVICE void serve(const Timeline& timeline, Stage* stages, Ring<2>& ring) {
  constexpr int QUADS = MAX_HEADS * DELTA_SLICE / 4;
  static_assert(QUADS * STAGE_STEPS / 2 == 32 * (WARPS - 1));
  const DeltaScanParams& p = timeline.p;
  const int thread = threadIdx.x - SCANNERS, lane = laneId(), width = p.valueHeads * DELTA_HEAD;
  const bool takesGates = warpId() == 2 * WARPS - 1;
  const int step = 2 * (takesGates ? lane / 4 : thread / QUADS), head = headOf(timeline, lane % 4);
  const int channel = valueChannelOf(timeline, thread % QUADS);
  const Column column = takesGates ? timeline.gate(head) : timeline.channel(channel);
  const Vectors* vectors = vectorsOf(timeline, blockIdx.y, timeline.keyHead());
  const float decayRate = p.decayRate[head], decayBias = p.decayBias[head];
  float4 taps[4];
  loadTaps(taps, p, channel);
  float* out = p.out + (ptrdiff_t(timeline.segment.firstRow) - timeline.segment.replay) * width +
               timeline.firstHead() * DELTA_HEAD + blockIdx.x % SLICES * DELTA_SLICE + thread % DELTA_SLICE;
  const int heads = timeline.heads();
  awaitInputs();

  // Steps before `first` have been handed over, and those before `done` written out.
  for (int first = 0, done = 0, turn = 0; done < timeline.steps(); turn++) {
    Stage& stage = stages[turn % 2];
    FillBarrier& filled = ring.filled[turn % 2];
    const int count = timeline.batchFrom(first, STAGE_STEPS), own = min(count - step, 2);
    float4 made[2];
    if (own > 0 && !takesGates) convolve(made, column, taps, first + step, own);
#pragma unroll
    for (int i = 0; i < 2 && own > 0 && takesGates; i++) {
      const int row = HISTORY + first + step + min(i, own - 1);
      const float2 gates =
          gatesOf(column.at<float>(row) + decayBias, column.at<float>(row, p.valueHeads), decayRate);
      made[i] = {gates.x, gates.y};
    }
    ring.drained[turn % 2].wait(turn / 2 % 2 ^ 1);
    if (takesGates && count > 0 && isFiller()) {
      filled.copy(stage.vectors, vectors + first, count * sizeof(Vectors));
      filled.seal(count * sizeof(Vectors));
    }
#pragma unroll
    for (int i = 0; i < 2 && own > 0; i++) {
      if (takesGates) {
        stage.gates[step + i][lane % 4] = {made[i].x, made[i].y};
      } else {
        store4(&stage.values[step + i][0][0] + 4 * (thread % QUADS), made[i]);
      }
    }
    if (turn >= 2) {
      const int scanned = timeline.batchFrom(done, STAGE_STEPS);
#pragma unroll
      for (int i = 0; i < 2 * MAX_HEADS; i++) {
        const int at = thread / DELTA_SLICE + STAGE_STEPS / 2 * (i / MAX_HEADS), h = i % MAX_HEADS;
        // Neighbours read different halves first, which keeps them in different banks.
        const float* from = stage.shares[at + 1][h][thread % DELTA_SLICE];
        const float4 sums = load4(from + (lane & 4)) + load4(from + (~lane & 4));
        if (at < scanned && h < heads && done >= timeline.segment.replay)
          out[(done + at) * width + h * DELTA_HEAD] = (sums.x + sums.z) + (sums.y + sums.w);
      }
      done += scanned;
    }
    if (count > 0) filled.arrive();
    first += count;
  }
}

// A warp has four rows of each head. Neighbouring lanes have the same columns of different rows, which halves
// the time that shared memory takes to give them a vector.
struct Scanner {
  float4 s[MAX_HEADS][4];

  MF_DEVICE static int row() { return threadIdx.x / 32 * 4 + laneId() % 4; }
  MF_DEVICE static int firstColumn() { return 4 * (laneId() / 4); }

  MF_DEVICE static void load(float4 (&v)[4], const float* from) {
#pragma unroll
    for (int i = 0; i < 4; i++) v[i] = swapPairs(load4(from + 32 * i));
  }

  MF_DEVICE void dots(float (&shares)[MAX_HEADS], const float4 (&v)[4]) const {
#pragma unroll
    for (int h = 0; h < MAX_HEADS; h++) shares[h] = shareOfDot(s[h], v);
  }

  // A step's outputs are worked out during the next step's shuffles. Keys and gates are read a step ahead, so
  // the last step reads, and does not use, whatever follows them in the stage.
  MF_DEVICE void scan(Stage& stage, int count) {
    float4 k[4], q[4] = {};
    float2 gates[MAX_HEADS];
    float outputs[MAX_HEADS];
    const float *vectors = pinned(&stage.vectors[0][0][firstColumn()]),
                *values = pinned(&stage.values[0][0][row()]);
    float* shares = pinned(&stage.shares[0][0][row()][laneId() / 4]);
    const auto readGates = [&](int step) {
#pragma unroll
      for (int h = 0; h < MAX_HEADS; h++) gates[h] = (&stage.gates[0][h])[step * (MAX_HEADS + 1)];
    };
    const auto leaveOutputs = [&](int step) {
#pragma unroll
      for (int h = 0; h < MAX_HEADS; h++) shares[(step * MAX_HEADS + h) * SCANNERS] = outputs[h];
    };
    readGates(0);
    load(k, vectors + DELTA_HEAD);
    const auto advance = [&](int step) {
      float sums[MAX_HEADS], deltas[MAX_HEADS];
      float4 next[4];
      load(next, vectors + (2 * step + 3) * DELTA_HEAD);
#pragma unroll
      for (int h = 0; h < MAX_HEADS; h++) deltas[h] = values[(step * MAX_HEADS + h) * DELTA_SLICE];
      const auto addAcross = [&](int lanes) {
#pragma unroll
        for (int h = 0; h < MAX_HEADS; h++) sums[h] += __shfl_xor_sync(ALL_LANES, sums[h], lanes);
      };
      dots(sums, k);
      addAcross(16);
      dots(outputs, q);
      load(q, vectors + 2 * step * DELTA_HEAD);
      addAcross(8);
      addAcross(4);
#pragma unroll
      for (int h = 0; h < MAX_HEADS; h++) {
        const float delta = gates[h].y * fmaf(-gates[h].x, sums[h], deltas[h]);
#pragma unroll
        for (int i = 0; i < 4; i++) s[h][i] = fma4(k[i], delta, s[h][i] * gates[h].x);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) k[i] = next[i];
      readGates(step + 1);
      leaveOutputs(step);
    };
    // Unrolled further, the loop outgrows the instruction cache.
#pragma unroll 4
    for (int step = 0; step < count; step++) advance(step);
    dots(outputs, q);
    leaveOutputs(count);
  }
};

__global__ void __launch_bounds__(2 * SCANNERS, 1) scan(const __grid_constant__ DeltaScanParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Ring<2> ring;
  startNext();
  const Timeline timeline{p, p.segments[blockIdx.y]};
  if (timeline.segment.rows == 0) return leaveIdle();
  Stage* stages = reinterpret_cast<Stage*>(memory);
  // Every thread arrives for itself, since racecheck cannot follow one lane's arrival for its warp.
  if (threadIdx.x < 2) {
    ring.filled[threadIdx.x].init(FillBarrier::FILLERS + SCANNERS);
    ring.drained[threadIdx.x].init(SCANNERS);
    fenceCopies();
  }
  __syncthreads();
  if (warpId() >= WARPS) return serve(timeline, stages, ring);

  Scanner scanner;
  const StoredRows stored(timeline, scanner.row(), scanner.firstColumn());
  stored.load(scanner.s);
  awaitInputs();
  for (int first = 0, turn = 0; first < timeline.steps(); turn++) {
    const int count = timeline.batchFrom(first, STAGE_STEPS);
    ring.filled[turn % 2].wait(turn / 2 % 2);
    scanner.scan(stages[turn % 2], count);
    ring.drained[turn % 2].arrive();
    first += count;
    if (first == timeline.settled()) stored.store(scanner.s);
  }
}

MF_KERNEL("delta_net_prepare", prepare);
MF_KERNEL("delta_net_scan", scan);

}  // namespace delta_net_prefill
