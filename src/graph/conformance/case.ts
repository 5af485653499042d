import { Random } from "../../util/random.ts";
import { GROUP, type TernarySource } from "../../weights/types.ts";
import { type Backend, type HostArray, upload } from "../backend.ts";
import { Graph } from "../graph.ts";
import {
  type AttentionWeights,
  type HadamardBlock,
  type KvBits,
  NO_ROTATION,
  type Norm,
  type Rope,
  type Rotation,
} from "../ops.ts";
import { encodeStep, type SegmentInput, type Step, stepIn } from "../step.ts";
import type { DeviceBuffer, Phase, Precision, Region, Tensor } from "../tensor.ts";

/** The largest error allowed, as a share of the largest value in the reference's result. */
export type Tolerance = Readonly<Record<Precision, number>>;

export const NO_ERROR: Tolerance = { exact: 0, fast: 0 };
export const F32_ERROR: Tolerance = { exact: 2e-5, fast: 2e-5 };
export const F16_ERROR: Tolerance = { exact: 2e-3, fast: 2e-3 };
export const BF16_ERROR: Tolerance = { exact: 1e-2, fast: 1e-2 };
export const ACTIVATION_ERROR: Tolerance = { exact: 1e-3, fast: 2e-2 };

interface Named {
  readonly name: string;
  /** At the real model's widths, and so slow on an emulator. */
  readonly large?: boolean;
  /** The KV cache that it checks, which a self-test covers only when that one is in use. */
  readonly kvBits?: KvBits;
  /** Likewise, the head size of the attention that it checks. */
  readonly headDim?: number;
  /** Likewise, its Hadamard block, if that is not the usual 1024. */
  readonly block?: HadamardBlock;
}

/** Runs on a back end and on the reference, which must agree. */
export interface Agreement extends Named {
  readonly tolerance: Tolerance;
  run(rig: Rig): Float32Array[];
}

/** Gives pairs of results from one back end, which must be the same to the bit. */
interface Identity extends Named {
  pairs(rig: Rig): [Float32Array, Float32Array][];
}

export type Case = Agreement | Identity;

/** What is left out is as in Qwen3.5. */
export interface AttentionShape extends Pick<AttentionWeights, "heads" | "kvHeads" | "headDim"> {
  readonly gated?: boolean;
  readonly normed?: boolean;
  readonly pairs?: number;
  readonly ropeScale?: number;
}

/** Seeded inputs and one-off programs on a back end. */
export class Rig implements Disposable {
  readonly random: Random;
  private readonly owned = new DisposableStack();

  constructor(
    readonly backend: Backend,
    name: string,
    private readonly codeThree = backend.weights === "2bit",
  ) {
    this.random = new Random(1, name);
  }

  own(buffer: DeviceBuffer): DeviceBuffer {
    return this.owned.use(buffer);
  }

  buffer(data: HostArray): DeviceBuffer {
    return this.own(upload(this.backend, data));
  }

  norm(width: number): Norm {
    return { gain: this.buffer(this.random.normals(width, 1, 0.2)), epsilon: 1e-6 };
  }

  rotation(width: number, block: HadamardBlock = 1024): Rotation {
    return block === 1 ? NO_ROTATION : { block, signs: this.buffer(this.random.signs(width)) };
  }

  rope(pairs: number, scale = 1): Rope {
    return {
      pairs,
      scale,
      frequencies: this.buffer(Float32Array.from({ length: pairs }, (_, i) => 1e7 ** (-i / pairs))),
      axes: this.buffer(Int32Array.from({ length: pairs }, (_, i) => i % 3)),
    };
  }

  attention(shape: AttentionShape): AttentionWeights {
    const { heads, kvHeads, headDim, gated = true, normed = true, pairs = 32, ropeScale } = shape;
    const norms = normed ? { queryNorm: this.norm(headDim), keyNorm: this.norm(headDim) } : {};
    return { heads, kvHeads, headDim, gated, rope: this.rope(pairs, ropeScale), ...norms };
  }

  integers(values: readonly number[]): Region {
    return { buffer: this.buffer(Int32Array.of(-1, ...values)), offset: 4 };
  }

  /**
   * Every code that the layout holds occurs, and scales have both signs: no kernel may assume more. Only
   * `foldable` weights are like a trained model's, with three levels and scales within a factor of five.
   */
  ternary(
    outputs: number,
    inputs: number,
    foldable = false,
  ): TernarySource & { codes: Uint32Array; scales: Uint16Array } {
    const codes = this.random.fillTrits(new Uint32Array((outputs * inputs) / 16));
    if (this.codeThree && !foldable)
      for (let i = 0; i < codes.length; i += 7) codes[i] |= 3 << (2 * (i % 16));
    const spread = (share: number): number => (foldable ? 0.8 * share + (share < 0 ? -0.3 : 0.3) : share);
    const scale = (): number => spread(this.random.uniform(-1.5, 1.5)) / Math.sqrt(inputs / 2);
    const scales = new Uint16Array(Float16Array.from({ length: (outputs * inputs) / GROUP }, scale).buffer);
    const readRows: TernarySource["readRows"] = (first, count, toCodes, toScales) => {
      const [begin, end] = [first * inputs, (first + count) * inputs];
      toCodes.set(codes.subarray(begin / 16, end / 16));
      toScales.set(scales.subarray(begin / GROUP, end / GROUP));
    };
    return { outputs, inputs, codes, scales, readRows };
  }

  /** A step with a spare segment, unless it is a lone prefill, and the padding rows that the back end's bucket brings. */
  step(phase: Phase, segments: readonly SegmentInput[]): Step {
    const rows = segments.reduce((sum, { tokens }) => sum + tokens.length, 0);
    const segmentCount = phase === "prefill" && segments.length === 1 ? 1 : segments.length + 1;
    const shape = { phase, rowCount: this.backend.bucket(rows, phase), segmentCount };
    return stepIn({ buffer: this.buffer(encodeStep(shape, segments)), offset: 0 }, shape);
  }

  /**
   * Runs the graph that `record` builds, and returns the first `rows` rows of its result. `input` makes a
   * tensor of `rowCount` rows from data for the first `rows`; the others are NaN, and must not leak.
   */
  evaluate(
    { rows, rowCount = rows }: { rows: number; rowCount?: number },
    record: (g: Graph, input: (data: Float32Array) => Tensor) => Tensor,
  ): Float32Array {
    const g = new Graph();
    const feeds: [Tensor, Float32Array][] = [];
    const out = record(g, (data) => {
      const x = g.input(rowCount, data.length / rows);
      const padded = new Float32Array(x.rows * x.width).fill(Number.NaN);
      padded.set(data);
      feeds.push([x, padded]);
      return x;
    });
    g.output(out);
    using program = this.backend.compile(g);
    if (out.width > 0) program.write(out, new Float32Array(out.rows * out.width).fill(Number.NaN));
    for (const [x, data] of feeds) program.write(x, data);
    program.run();
    const result = new Float32Array(Math.min(rows, out.rows) * out.width);
    return result.length > 0 ? program.read(out, result) : result;
  }

  [Symbol.dispose](): void {
    this.owned.dispose();
  }
}

export function concat(parts: readonly Float32Array[]): Float32Array {
  return new Float32Array(Bun.concatArrayBuffers([...parts]));
}

/** The high half of each float. */
export function bf16(values: Float32Array): Uint16Array {
  return Uint16Array.from(new Uint32Array(values.buffer), (word) => word >>> 16);
}

/** Rows `begin` up to `end` of a row-major array. */
export function sliceRows(data: Float32Array, width: number, begin: number, end: number): Float32Array {
  return data.subarray(begin * width, end * width);
}

/** A segment of `rows` placeholder tokens, for ops that read no token. */
export function segmentOf(rows: number, fields: Partial<SegmentInput>): SegmentInput {
  return { tokens: new Array(rows).fill(0), slot: 0, start: 0, replay: 0, commit: rows, bank: 0, ...fields };
}

/** Column `column` of a row-major array, whose words there are i32, as numbers. */
export function integerColumn(data: Float32Array, width: number, column: number): Float32Array {
  const words = new Int32Array(data.buffer, data.byteOffset, data.length);
  return Float32Array.from({ length: data.length / width }, (_, row) => words[row * width + column]);
}
