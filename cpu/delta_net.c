// delta_net: convolution, normalisation and the gated delta rule.
//
// Shapes  See DeltaNetOp in src/graph/ops.ts.
// Layout  A head's state is [value, key]. Scratch holds a copy of it for the rows that are not committed.
// Work    Value head x of segment y. Rows are prepared a chunk at a time, and then a group of the state's
//         rows goes through the whole chunk while it is in the first-level cache. Chunks change no
//         arithmetic.
// Bound   Memory bandwidth when decoding: the state is read and written once. Multiplies in prefill.
// Oracle  src/graph/reference/delta-net.ts.

#include "functions.h"

enum { HISTORY = CONV_TAPS - 1, DELTA_VECTORS = DELTA_HEAD / LANES, CHUNK_ROWS = 12 };
// A group of the state's rows is a run from each quarter, since one sequential stream does not fill a core's
// memory queues. As many as fit in registers are updated together.
enum {
  GROUP_ROWS = LANES > 8 ? LANES : 8,
  STATE_RUNS = 4,
  RUN_ROWS = GROUP_ROWS / STATE_RUNS,
  UPDATE_ROWS = REGISTERS / 4
};
enum { QUERY_PART, KEY_PART, VALUE_PART, PARTS };

typedef Floats StateRow[DELTA_VECTORS];

// One head of one segment. Its timeline is HISTORY rows, then the replayed rows, then the new ones.
typedef struct {
  const DeltaNetParams* p;
  SegmentRecord segment;
  size_t head, conv_width, columns[PARTS];
} Timeline;

typedef struct {
  const float *qkv, *gates;
} RawRow;

typedef struct {
  _Alignas(Floats) float parts[PARTS][DELTA_HEAD];
  float decay, beta;
  // Null for a replayed row.
  float* out;
} PreparedRow;

static float* journal_row(const Timeline* line, size_t bank, size_t row) {
  const DeltaNetParams* p = line->p;
  return p->journal + ((2 * (size_t)line->segment.slot + bank) * p->journalRows + row) * p->journalWidth;
}

// Rows from before the sequence began are zero, and given as null.
static RawRow raw_row(const Timeline* line, size_t time) {
  const DeltaNetParams* p = line->p;
  const size_t journalled = HISTORY + (size_t)line->segment.replay;
  if (time >= journalled) {
    const size_t row = (size_t)line->segment.firstRow + time - journalled;
    return (RawRow){p->qkv + row * p->qkvStride, p->gates + row * 2 * p->valueHeads};
  }
  if (line->segment.start == 0) return (RawRow){NULL, NULL};
  const float* row = journal_row(line, (size_t)line->segment.bank, time);
  return (RawRow){row, row + line->conv_width};
}

typedef float Taps[PARTS][CONV_TAPS][DELTA_HEAD];

static void prepare_row(const Timeline* line, Taps taps, size_t t, PreparedRow* row) {
  static const float zeros[DELTA_HEAD];
  const DeltaNetParams* p = line->p;
  RawRow window[CONV_TAPS];
  for (size_t tap = 0; tap < CONV_TAPS; tap++) window[tap] = raw_row(line, t + tap);

  for (size_t part = 0; part < PARTS; part++) {
    float* x = row->parts[part];
    // Rows lie too far apart for the hardware to foresee them.
    prefetch(window[HISTORY].qkv, (CHUNK_ROWS * p->qkvStride + line->columns[part]) * sizeof *x,
             sizeof row->parts[part]);
    for (size_t i = 0; i < DELTA_HEAD; i += LANES) {
      Floats sum = {0};
      UNROLL for (size_t tap = 0; tap < CONV_TAPS; tap++) {
        const float* raw = window[tap].qkv ? window[tap].qkv + line->columns[part] : zeros;
        sum = mul_add(load(taps[part][tap] + i), load(raw + i), sum);
      }
      store(x + i, silu(sum));
    }
    if (part == VALUE_PART) continue;
    const float length = sqrtf(sum_of_squares(x, DELTA_HEAD) + p->lengthEpsilon);
    const float scale = (part == QUERY_PART ? 1 / sqrtf(DELTA_HEAD) : 1) / length;
    for (size_t i = 0; i < DELTA_HEAD; i += LANES) store(x + i, load(x + i) * scale);
  }

  const float* gates = window[HISTORY].gates;
  const float a = gates[line->head] + p->decayBias[line->head];
  row->decay = expf(p->decayRate[line->head] * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
  row->beta = 1 / (1 + expf(-gates[p->valueHeads + line->head]));
  const size_t replay = (size_t)line->segment.replay, out_row = (size_t)line->segment.firstRow + t - replay;
  row->out = t < replay ? NULL : p->out + (out_row * p->valueHeads + line->head) * DELTA_HEAD;
}

// How far row `i` of a group lies from its first.
INLINE size_t group_row(size_t i) { return i / RUN_ROWS * (DELTA_HEAD / STATE_RUNS) + i % RUN_ROWS; }

// Folds one row into the group of the state that begins with value `first`. With `cold`, it asks for the next
// group.
INLINE void fold_row(StateRow* restrict state, size_t first, const PreparedRow* restrict row, bool cold) {
  const Floats *q = (const Floats*)row->parts[QUERY_PART], *k = (const Floats*)row->parts[KEY_PART];
  Floats recalled[GROUP_ROWS] = {0}, outputs[GROUP_ROWS];
  ROLLED for (size_t j = 0; j < DELTA_VECTORS; j++) {
    const Floats key = in_register(k[j]);
    UNROLL for (size_t i = 0; i < GROUP_ROWS; i++) recalled[i] =
        mul_add(state[first + group_row(i)][j], key, recalled[i]);
  }
  float deltas[GROUP_ROWS];
  UNROLL for (size_t i = 0; i < GROUP_ROWS; i += LANES) {
#define LANE_VALUE(lane) row->parts[VALUE_PART][first + group_row(i + (lane))]
    store(deltas + i,
          row->beta * ((Floats){EACH_LANE(LANE_VALUE)} - row->decay * sum_lanes_of_each(recalled + i)));
  }
  ROLLED for (size_t part = 0; part < GROUP_ROWS; part += UPDATE_ROWS) {
    StateRow* rows = state + first + group_row(part);
    Floats sums[UPDATE_ROWS] = {0};
    ROLLED for (size_t j = 0; j < DELTA_VECTORS; j++) {
      const Floats key = in_register(k[j]), query = in_register(q[j]);
      UNROLL for (size_t i = 0; i < UPDATE_ROWS; i++) {
        if (cold && i % RUN_ROWS == 0)
          prefetch_near(rows + group_row(i) + RUN_ROWS, j * RUN_ROWS * sizeof key, RUN_ROWS * sizeof key);
        Floats* entry = &rows[group_row(i)][j];
        *entry = mul_add(splat(deltas[part + i]), key, *entry * row->decay);
        sums[i] = mul_add(*entry, query, sums[i]);
      }
    }
    UNROLL for (size_t i = 0; i < UPDATE_ROWS; i++) outputs[part + i] = sums[i];
  }
  if (!row->out) return;
  float results[GROUP_ROWS];
  UNROLL for (size_t i = 0; i < GROUP_ROWS; i += LANES) store(results + i, sum_lanes_of_each(outputs + i));
  UNROLL for (size_t i = 0; i < GROUP_ROWS; i += RUN_ROWS)
      memcpy(row->out + first + group_row(i), results + i, RUN_ROWS * sizeof *results);
}

static void fold_rows(const Timeline* line, Taps taps, Range rows, StateRow* state) {
  for (size_t begin = rows.begin; begin < rows.end; begin += CHUNK_ROWS) {
    const size_t count = smaller(CHUNK_ROWS, rows.end - begin);
    PreparedRow chunk[CHUNK_ROWS];
    for (size_t t = 0; t < count; t++) prepare_row(line, taps, begin + t, chunk + t);
    for (size_t first = 0; first < DELTA_HEAD / STATE_RUNS; first += RUN_ROWS) {
      fold_row(state, first, chunk, true);
      for (size_t t = 1; t < count; t++) fold_row(state, first, chunk + t, false);
    }
  }
}

// Copies the head's columns of the timeline's `times` to the other bank, or appends the new ones to this one.
static void write_journal(const Timeline* line, Range times) {
  const DeltaNetParams* p = line->p;
  const bool appends = line->segment.commit < 0;
  const size_t bank = (size_t)(appends ? line->segment.bank : 1 - line->segment.bank);
  const size_t first = appends ? HISTORY + (size_t)line->segment.replay : times.begin;
  const bool owns_keys = line->head % (p->valueHeads / p->keyHeads) == 0;
  for (size_t time = first; time < times.end; time++) {
    const RawRow raw = raw_row(line, time);
    float* to = journal_row(line, bank, time - times.begin);
    for (size_t part = owns_keys ? QUERY_PART : VALUE_PART; part < PARTS; part++) {
      const size_t at = line->columns[part];
      for (size_t i = at; i < at + DELTA_HEAD; i += LANES)
        store(to + i, raw.qkv ? load(raw.qkv + i) : splat(0));
    }
    for (size_t i = line->head; i < 2 * p->valueHeads; i += p->valueHeads) {
      to[line->conv_width + i] = raw.gates ? raw.gates[i] : 0;
    }
  }
}

static void delta_net(const void* params, const Task* task) {
  const DeltaNetParams* p = params;
  const SegmentRecord segment = p->segments[task->y];
  if (segment.rows == 0) return;
  const size_t head = task->x, key_heads = p->keyHeads, key_head = head / (p->valueHeads / key_heads);
  const Timeline line = {
      .p = p,
      .segment = segment,
      .head = head,
      .conv_width = (2 * key_heads + p->valueHeads) * DELTA_HEAD,
      .columns = {key_head * DELTA_HEAD, (key_heads + key_head) * DELTA_HEAD,
                  (2 * key_heads + head) * DELTA_HEAD},
  };
  Taps taps;
  for (size_t part = 0; part < PARTS; part++) {
    const float* conv = p->conv + line.columns[part] * CONV_TAPS;
    for (size_t i = 0; i < DELTA_HEAD; i++) {
      UNROLL for (size_t tap = 0; tap < CONV_TAPS; tap++) taps[part][tap][i] = conv[i * CONV_TAPS + tap];
    }
  }

  const size_t committed = (size_t)(segment.replay + segment.commit),
               all = (size_t)(segment.replay + segment.rows);
  const size_t state_bytes = DELTA_HEAD * sizeof(StateRow);
  StateRow* stored = (StateRow*)p->matrices + ((size_t)segment.slot * p->valueHeads + head) * DELTA_HEAD;
  if (segment.start == segment.replay) memset(stored, 0, state_bytes);
  fold_rows(&line, taps, (Range){0, committed}, stored);
  if (committed < all)
    fold_rows(&line, taps, (Range){committed, all}, memcpy(task->scratch, stored, state_bytes));
  write_journal(&line, (Range){committed, HISTORY + all});
}
