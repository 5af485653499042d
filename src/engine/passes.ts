import { EngineError } from "../errors.ts";
import type { Backend, OpTime, Program } from "../graph/backend.ts";
import { Graph } from "../graph/graph.ts";
import { encodeStep, type SegmentInput, type StepShape, stepBytes, stepIn } from "../graph/step.ts";
import { type DeviceBuffer, MAX_DECODE_ROWS, type Phase, type Tensor } from "../graph/tensor.ts";
import { head, type TowerState, trunk } from "../model/tower.ts";
import type { TowerWeights } from "../model/weights.ts";

const MAX_PROGRAMS = 48;

/** What to bring back for each predicted row, beyond its best token. */
export interface Readout {
  /** How many of the best tokens. The default is 1. */
  readonly topK?: number;
  /** The whole row of logits. */
  readonly logits?: boolean;
  /** Runs each pass one launch at a time and reports how long its ops took. */
  readonly onProfile?: (times: OpTime[]) => void;
}

export interface Prediction {
  /** The argmax, the lowest id on a tie. */
  readonly token: number;
  readonly top: readonly { readonly token: number; readonly logit: number }[];
  readonly logits?: Float32Array;
}

/** Which rows of a pass go through the output head. */
export type Predicted = "none" | "last" | "all";

interface Recorded {
  readonly program: Program;
  readonly result?: { readonly logits: Tensor; readonly best: Tensor };
}

/** Runs passes of the tower, recording a program for each shape the first time that it is needed. */
export class Passes {
  /** Least recently used first. */
  private readonly recorded = new Map<string, Recorded>();
  private readonly stepBuffer: DeviceBuffer;

  constructor(
    private readonly backend: Backend,
    private readonly weights: TowerWeights,
    private readonly state: TowerState,
  ) {
    const rowCount = Math.max(backend.prefillRows, MAX_DECODE_ROWS);
    this.stepBuffer = backend.allocate(
      stepBytes({ phase: "prefill", rowCount, segmentCount: MAX_DECODE_ROWS }),
    );
  }

  run(phase: Phase, segments: readonly SegmentInput[], predicted: Predicted, readout: Readout): Prediction[] {
    const rows = segments.reduce((sum, { tokens }) => sum + tokens.length, 0);
    const rowCount = this.backend.bucket(rows, phase);
    const shape = { phase, rowCount, segmentCount: 2 ** Math.ceil(Math.log2(segments.length)) };
    const k = readout.topK ?? 1;
    const { program, result } = this.programFor(shape, predicted, k);
    this.backend.write({ buffer: this.stepBuffer, offset: 0 }, encodeStep(shape, segments));
    if (readout.onProfile) readout.onProfile(program.profile());
    else program.run();
    if (!result) return [];

    const count = predicted === "all" ? rows : 1;
    const vocab = result.logits.width;
    const ids = program.read(result.best, new Int32Array(count * 2 * k));
    const scores = new Float32Array(ids.buffer);
    const logits = readout.logits ? program.read(result.logits, new Float32Array(count * vocab)) : undefined;
    return Array.from({ length: count }, (_, row) => {
      const top = Array.from({ length: k }, (_, rank) => {
        const at = 2 * (row * k + rank);
        return { token: ids[at], logit: scores[at + 1] };
      });
      if (!top.every(({ logit }) => Number.isFinite(logit))) {
        throw new EngineError(
          "device_failure",
          "The model gave a logit that is not finite. Check the weights with `mlxfast verify-transform`.",
        );
      }
      return { token: top[0].token, top, logits: logits?.subarray(row * vocab, (row + 1) * vocab) };
    });
  }

  /** Drops every program, because a buffer that they refer to is going away. */
  forget(): void {
    for (const { program } of this.recorded.values()) program[Symbol.dispose]();
    this.recorded.clear();
  }

  private programFor(shape: StepShape, predicted: Predicted, k: number): Recorded {
    const key = `${shape.phase} ${shape.rowCount} ${shape.segmentCount} ${predicted === "none" || predicted + k}`;
    const entry = this.recorded.get(key) ?? this.record(shape, predicted, k);
    this.recorded.delete(key);
    this.recorded.set(key, entry);
    if (this.recorded.size > MAX_PROGRAMS) {
      const [[oldestKey, oldest]] = this.recorded;
      oldest.program[Symbol.dispose]();
      this.recorded.delete(oldestKey);
    }
    return entry;
  }

  private record(shape: StepShape, predicted: Predicted, k: number): Recorded {
    const g = new Graph();
    const step = stepIn(this.stepBuffer, shape);
    const h = trunk(g, this.weights, this.state, step);
    if (predicted === "none") return { program: this.backend.compile(g) };
    const logits =
      predicted === "all"
        ? head(g, h, this.weights, shape.phase)
        : head(g, g.pickRows(h, step.lastRow, 1), this.weights, "decode");
    const result = { logits: g.output(logits), best: g.output(g.topK(logits, k)) };
    return { program: this.backend.compile(g), result };
  }
}
