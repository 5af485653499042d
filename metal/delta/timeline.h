// What both forms of the delta net share: a segment's rows, their journal, and their prepared form.

#pragma once

#include "common.h"

enum { HISTORY = CONV_TAPS - 1 };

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

// A step's heads, then each value head's decay and beta. A segment has room for the most that it can replay.
INLINE device float* prepared_step(DELTA_NET_PARAMETERS, uint segment, uint t) {
  return prepared + (uint(segments[segment].firstRow) + segment * p.journalRows + t) * p.journalWidth;
}

// The stored state's row for a value, counting through the heads.
INLINE device float* state_row(DELTA_NET_PARAMETERS, device const SegmentRecord* segment, uint value) {
  return matrices + (uint(segment->slot) * p.valueHeads * DELTA_HEAD + value) * DELTA_HEAD;
}

// Journals the rows that the pass leaves unsettled. The segment has four workers for each value.
INLINE void write_journal(DELTA_NET_PARAMETERS, device const SegmentRecord* segment, uint worker) {
  Timeline line = timeline_of(DELTA_NET_NAMES, segment);
  bool appends = segment->commit < 0;
  uint bank = uint(appends ? segment->bank : 1 - segment->bank);
  uint in_place = appends ? line.journalled : 0;
  device float* into =
      journal + ((2 * uint(segment->slot) + bank) * p.journalRows + in_place) * p.journalWidth;
  uint from = uint(segment->replay + segment->commit) + in_place;
  uint runs = line.conv_width / 4;
  uint per_row = runs + 2 * p.valueHeads;
  for (uint i = worker; i < (line.journalled + uint(segment->rows) - from) * per_row;
       i += 4 * p.valueHeads * DELTA_HEAD) {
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
