import {
  CONV_TAPS,
  convWidth,
  DELTA_HEAD,
  type DeltaNetOp,
  type DeltaNetWeights,
  journalWidth,
} from "../ops.ts";
import { decodeRecord, nextBank, SEGMENT_FIELDS, type SegmentRecord } from "../step.ts";
import { dot, sigmoid, silu, softplus } from "./math.ts";
import { run, type Values, view } from "./memory.ts";

const HISTORY = CONV_TAPS - 1;

/** Folds the last row of `window` into `state`, and returns that row's output. */
function advance(state: Float32Array, window: Float32Array[], w: DeltaNetWeights): Float32Array {
  const taps = view(Float32Array, w.conv);
  const convolved = Float32Array.from({ length: convWidth(w) }, (_, i) =>
    silu(window.reduce((sum, row, tap) => sum + taps[CONV_TAPS * i + tap] * row[i], 0)),
  );
  const unit = (head: number): Float32Array => {
    const v = run(convolved, head, DELTA_HEAD);
    const length = Math.sqrt(dot(v, v) + w.lengthEpsilon);
    return v.map((value) => value / length);
  };
  const gates = window[HISTORY].subarray(convWidth(w));
  const out = new Float32Array(w.valueHeads * DELTA_HEAD);
  for (let head = 0; head < w.valueHeads; head++) {
    const keyHead = Math.floor(head / (w.valueHeads / w.keyHeads));
    const q = unit(keyHead);
    const k = unit(w.keyHeads + keyHead);
    const v = run(convolved, 2 * w.keyHeads + head, DELTA_HEAD);
    const rate = view(Float32Array, w.decayRate)[head];
    const decay = Math.exp(rate * softplus(gates[head] + view(Float32Array, w.decayBias)[head]));
    const beta = sigmoid(gates[w.valueHeads + head]);
    for (let i = 0; i < DELTA_HEAD; i++) {
      const s = run(state, head * DELTA_HEAD + i, DELTA_HEAD);
      const delta = beta * (v[i] - decay * dot(s, k));
      for (let j = 0; j < DELTA_HEAD; j++) s[j] = decay * s[j] + delta * k[j];
      out[head * DELTA_HEAD + i] = dot(s, q) / Math.sqrt(DELTA_HEAD);
    }
  }
  return out;
}

function runSegment(op: DeltaNetOp, segment: SegmentRecord, values: Values): void {
  const { firstRow, rows, slot, start, replay, commit, bank } = segment;
  const width = journalWidth(op.weights);
  const journalRow = (whichBank: number, row: number): Float32Array =>
    run(view(Float32Array, op.state.journal), (2 * slot + whichBank) * op.state.journalRows + row, width);

  const timeline = Array.from({ length: HISTORY + replay }, (_, row) =>
    start === 0 ? new Float32Array(width) : journalRow(bank, row),
  );
  for (let row = firstRow; row < firstRow + rows; row++) {
    const raw = new Float32Array(width);
    raw.set(values.row(op.qkv, row).subarray(0, convWidth(op.weights)));
    raw.set(values.row(op.gates, row), convWidth(op.weights));
    timeline.push(raw);
  }

  const stored = run(view(Float32Array, op.state.matrices), slot, op.weights.valueHeads * DELTA_HEAD ** 2);
  if (start === replay) stored.fill(0);
  const state = stored.slice();
  for (let t = 0; t < replay + rows; t++) {
    const out = advance(state, timeline.slice(t, t + CONV_TAPS), op.weights);
    if (t >= replay) values.row(op.out, firstRow + t - replay).set(out);
    if (t + 1 === replay + commit) stored.set(state);
  }
  for (const [row, raw] of timeline.slice(replay + commit).entries())
    journalRow(nextBank(segment), row).set(raw);
}

export function deltaNet(op: DeltaNetOp, values: Values): void {
  for (let i = 0; i < op.step.segmentCount; i++) {
    const segment = decodeRecord(view(Int32Array, op.step.segments), i, SEGMENT_FIELDS);
    if (segment.rows > 0) runSegment(op, segment, values);
  }
}
