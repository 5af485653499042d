// What the delta net's kernels share. Those for decoding do the same arithmetic in the same order, since any
// may replay rows that another journalled.
#pragma once

#include "../common.cuh"

namespace delta_net {

constexpr int HISTORY = CONV_TAPS - 1;
// The steps that a warp prepares at once.
constexpr int BATCH = DELTA_BATCH;
constexpr int MAX_HEADS = 3;
constexpr int SCANNERS = 8 * DELTA_SLICE;
constexpr int SLICES = DELTA_HEAD / DELTA_SLICE;
enum Part { QUERY, KEY, VALUE, PARTS };

// One place in every row of a Timeline.
struct Column {
  const float *old, *fresh;
  int oldStride, freshStride;
  int firstStored, firstNew;  // Rows before a sequence's start are zero.

  MF_DEVICE const float* address(int row, int offset = 0) const {
    const bool isOld = row < firstNew;
    return (isOld ? old : fresh) + (row * (isOld ? oldStride : freshStride) + offset);
  }

  template <typename T>
  MF_DEVICE T at(int row, int offset = 0) const {
    return row < firstStored ? T{} : *reinterpret_cast<const T*>(address(row, offset));
  }
};

// A segment's raw inputs in order: HISTORY rows, the rows to replay, then the new rows. Step i reads rows i
// to i + HISTORY.
struct Timeline {
  const DeltaScanParams& p;
  SegmentRecord segment;

  MF_DEVICE int convWidth() const { return (2 * p.keyHeads + p.valueHeads) * DELTA_HEAD; }
  MF_DEVICE int firstNew() const { return HISTORY + segment.replay; }
  MF_DEVICE int steps() const { return segment.replay + segment.rows; }
  MF_DEVICE int settled() const { return segment.replay + segment.commit; }
  // Where decoding begins: a state in a spare slot already has the replayed rows.
  MF_DEVICE int firstStep() const { return segment.resumes ? segment.replay : 0; }
  MF_DEVICE int firstSlot() const { return segment.resumes ? segment.resumes : segment.slot; }
  MF_DEVICE int blocks() const { return gridDim.x / SLICES * SLICES; }
  MF_DEVICE int heads() const { return p.valueHeads / (gridDim.x / SLICES); }
  MF_DEVICE int firstHead() const { return blockIdx.x / SLICES * heads(); }
  MF_DEVICE int keyHead() const { return firstHead() / (p.valueHeads / p.keyHeads); }

  // A batch ends where the new rows begin, and where the state is stored.
  MF_DEVICE int batchFrom(int first, int most) const {
    return min(most, (first < segment.replay ? segment.replay
                      : first < settled()    ? settled()
                                             : steps()) -
                         first);
  }

  MF_DEVICE float* journal(int bank, int row) const {
    return p.journal + (size_t(2 * segment.slot + bank) * p.journalRows + row) * p.journalWidth;
  }

  // A pass that appends to its journal copies only the new rows.
  MF_DEVICE bool appends() const { return segment.commit < 0; }
  MF_DEVICE int firstCopied() const { return appends() ? firstNew() : settled(); }
  MF_DEVICE float* firstCopy() const {
    return journal(appends() ? segment.bank : 1 - segment.bank, firstCopied() - settled());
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

// A block with fewer than MAX_HEADS value heads repeats its last.
MF_DEVICE int headOf(const Timeline& timeline, int inBlock) {
  return timeline.firstHead() + min(inBlock, timeline.heads() - 1);
}

// The first channel of one of the block's quads of values, which are four to a head.
MF_DEVICE int valueChannelOf(const Timeline& timeline, int quad) {
  return (2 * timeline.p.keyHeads + headOf(timeline, quad / 4)) * DELTA_HEAD +
         blockIdx.x % SLICES * DELTA_SLICE + 4 * (quad % 4);
}

MF_DEVICE void loadTaps(float4 (&taps)[4], const DeltaScanParams& p, int channel) {
#pragma unroll
  for (int i = 0; i < 4; i++) taps[i] = load4(p.conv + CONV_TAPS * (channel + i));
}

// SiLU of the convolution, for the lane's four channels in `count` steps from `first`.
template <int STEPS>
MF_DEVICE void convolve(float4 (&out)[STEPS], const Column& channels, const float4 (&taps)[4], int first,
                        int count) {
  float4 rows[HISTORY + STEPS];
#pragma unroll
  for (int i = 0; i < HISTORY + STEPS; i++)
    rows[i] = channels.at<float4>(first + min(i, HISTORY + count - 1));
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    const float4* m = rows + i;
    out[i] = silu(float4{
        dot4(taps[0], {m[0].x, m[1].x, m[2].x, m[3].x}), dot4(taps[1], {m[0].y, m[1].y, m[2].y, m[3].y}),
        dot4(taps[2], {m[0].z, m[1].z, m[2].z, m[3].z}), dot4(taps[3], {m[0].w, m[1].w, m[2].w, m[3].w})});
  }
}

// Scales a warp's keys to length 1, or its queries to 1 / sqrt(DELTA_HEAD).
template <int STEPS>
MF_DEVICE void normalise(float4 (&rows)[STEPS], int part, float epsilon) {
  float lengths[STEPS];
#pragma unroll
  for (int i = 0; i < STEPS; i++) lengths[i] = dot4(rows[i], rows[i]);
  sumEachOverLanes<32>(lengths);
#pragma unroll
  for (int i = 0; i < STEPS; i++)
    rows[i] = rows[i] * rsqrtf((lengths[i] + epsilon) * (part == QUERY ? DELTA_HEAD : 1));
}

// Decay and beta. `a` already has its bias.
MF_DEVICE float2 gatesOf(float a, float b, float decayRate) {
  const float softplus = fmaxf(a, 0.0f) + log1pf(__expf(-fabsf(a)));
  return {expf(decayRate * softplus), sigmoid(b)};
}

// Where a thread's part of the state is kept between passes. With fewer than MAX_HEADS heads, the spare rows
// are scanned too, but touch no global memory.
struct StoredRows {
  float* first;
  int heads;
  bool exists;

  MF_DEVICE StoredRows(const Timeline& timeline, int slot, int row, int column)
      : first(timeline.p.matrices + column +
              DELTA_HEAD * ((size_t(slot) * timeline.p.valueHeads + timeline.firstHead()) * DELTA_HEAD +
                            blockIdx.x % SLICES * DELTA_SLICE + row)),
        heads(timeline.heads()),
        exists(timeline.segment.start - timeline.segment.replay + timeline.firstStep() > 0) {}

  MF_DEVICE float* at(int i) const { return first + i / 4 * DELTA_HEAD * DELTA_HEAD + i % 4 * 32; }

  MF_DEVICE void load(float4 (&s)[MAX_HEADS][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * MAX_HEADS; i++)
      s[i / 4][i % 4] = i / 4 < heads && exists ? load4(at(i)) : splat4(0.0f);
  }

  MF_DEVICE void store(const float4 (&s)[MAX_HEADS][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * MAX_HEADS; i++) {
      if (i / 4 < heads) store4(at(i), s[i / 4][i % 4]);
    }
  }
};

// Copies what the next pass needs into the journal, one channel a thread and AT_ONCE rows at a time.
template <int AT_ONCE>
MF_DEVICE void writeJournal(const Timeline& timeline, int thread, int threads) {
  const int first = timeline.firstCopied(), rows = HISTORY + timeline.steps() - first;
  const int channels = timeline.convWidth();
#pragma unroll 1
  for (int at = thread; at < channels + 2 * timeline.p.valueHeads; at += threads) {
    const Column from = at < channels ? timeline.channel(at) : timeline.gate(at - channels);
    float* to = timeline.firstCopy() + at;
#pragma unroll 1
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

}  // namespace delta_net
