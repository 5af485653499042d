import { type Backend, type MatrixSource, sendCodes, shapeOf } from "../graph/backend.ts";
import type { DeviceBuffer, Matrix } from "../graph/tensor.ts";
import { ternaryBytes } from "../graph/traffic.ts";
import { EngineError } from "../util/errors.ts";
import { GROUP, type TernarySource } from "../weights/types.ts";
import { bind, type Launch, launch, roundUp } from "./launch.ts";
import type { Lowering, Survey } from "./lowering.ts";
import { PARAMS } from "./params.ts";

/** Weights in one piece: 8 MiB of codes. Loading never holds more than this twice. */
const PIECE_WEIGHTS = 32 * 2 ** 20;

function usesCodeThree(codes: Uint32Array): boolean {
  let pairs = 0;
  for (let i = 0; i < codes.length; i++) pairs |= codes[i] & (codes[i] >>> 1);
  return (pairs & 0x55555555) !== 0;
}

/** Spreads rows of `from` entries to `to` in place, with zeros after each. */
function padRows(data: Uint32Array | Uint16Array, rows: number, from: number, to: number): void {
  if (from === to) return;
  for (let row = rows - 1; row >= 0; row--) {
    data.copyWithin(row * to, row * from, (row + 1) * from).fill(0, row * to + from, (row + 1) * to);
  }
}

/** `count` rows of one source from its row `first`, which go to row `at` of a piece. */
interface Run {
  readonly part: TernarySource;
  readonly first: number;
  readonly count: number;
  readonly at: number;
}

/** `count` rows of the parts, taken end to end, from row `first`. Rows past them are zero. */
function runsOf(parts: readonly TernarySource[], first: number, count: number, at: number): Run[] {
  const zeros: TernarySource = {
    outputs: Infinity,
    inputs: parts[0].inputs,
    readRows(_first, _count, ...arrays) {
      for (const array of arrays) array.fill(0);
    },
  };
  let base = 0;
  return [...parts, zeros].flatMap((part) => {
    const [begin, end] = [Math.max(first, base), Math.min(first + count, base + part.outputs)];
    const run = { part, first: begin - base, count: end - begin, at: at + begin - first };
    base += part.outputs;
    return begin < end ? [run] : [];
  });
}

/** Streams ternary rows from their files, through a staging area, into a device's layout. */
export class MatrixLoader {
  private readonly codes = new Uint32Array(PIECE_WEIGHTS / 16);
  private readonly scales = new Uint16Array(PIECE_WEIGHTS / GROUP);
  private staged: { codes: DeviceBuffer; scales: DeviceBuffer } | undefined;

  constructor(
    private readonly backend: Backend,
    private readonly lowering: Lowering,
    private readonly run: (only: Launch) => void,
  ) {}

  load(source: MatrixSource): Matrix {
    const { backend, lowering } = this;
    const { parts, outputs, inputs: width, gateUp } = shapeOf(source);
    const inputs = roundUp(width, lowering.inputTile);
    this.staged ??= {
      codes: backend.allocate(this.codes.byteLength),
      scales: backend.allocate(this.scales.byteLength),
    };
    const padded = roundUp(outputs, lowering.rowTile);
    const layout = backend.weights;
    using onFailure = new DisposableStack();
    const { survey } = lowering;
    const surveyBytes = survey ? padded * survey.rowBytes + 4 : 0;
    const buffer = onFailure.use(backend.allocate(ternaryBytes(padded, inputs, layout) + surveyBytes));
    const pieceRows = Math.floor(PIECE_WEIGHTS / inputs / lowering.rowTile) * lowering.rowTile;
    for (let first = 0; first < padded; first += pieceRows) {
      const rows = Math.min(pieceRows, padded - first);
      const runs = gateUp
        ? parts.flatMap((part, nth) => runsOf([part], first / 2, rows / 2, (nth * rows) / 2))
        : runsOf(parts, first, rows, 0);
      // Codes pass through the host only to be padded or scanned.
      if (width === inputs && layout !== "trits") {
        for (const run of runs) this.send(run, inputs, this.staged.codes);
      } else {
        backend.write(
          { buffer: this.staged.codes, offset: 0 },
          this.gather(runs, rows, { outputs, width, inputs }),
        );
      }
      backend.write(
        { buffer: this.staged.scales, offset: 0 },
        this.scales.subarray(0, (rows * inputs) / GROUP),
      );
      const out = { buffer, offset: ternaryBytes(first, inputs, layout) };
      const bound = bind(PARAMS.Repack, { ...this.staged, out, rows, inputs, gateUp: Number(gateUp) });
      this.run(
        launch(layout === "trits" ? "repack_trits" : "repack", bound, lowering.repackShape(rows, inputs)),
      );
    }
    const matrix = { buffer, layout, outputs, inputs: width, gateUp };
    const foldable = survey !== undefined && this.passes(survey, matrix);
    onFailure.move();
    return { ...matrix, foldable };
  }

  /** The kernel's answer is the last word of the matrix's buffer. */
  private passes(survey: Survey, matrix: Matrix): boolean {
    const refused = { buffer: matrix.buffer, offset: matrix.buffer.bytes - 4 };
    this.run(survey.launch(matrix, refused));
    return this.backend.read(refused, new Uint32Array(1))[0] === 0;
  }

  private placeOf({ at, count }: Run, inputs: number): [Uint32Array, Uint16Array] {
    const [from, to] = [at * inputs, (at + count) * inputs];
    return [this.codes.subarray(from / 16, to / 16), this.scales.subarray(from / GROUP, to / GROUP)];
  }

  /** Leaves a run's codes in the device's staging area, and its scales in the host's. */
  private send(run: Run, inputs: number, buffer: DeviceBuffer): void {
    const to = { buffer, offset: (run.at * inputs) / 4 };
    sendCodes(this.backend, to, run.part, run.first, run.count, ...this.placeOf(run, inputs));
  }

  /** Reads a whole piece on the host, pads its rows from `width` to `inputs`, and returns its codes. */
  private gather(
    runs: readonly Run[],
    rows: number,
    { outputs, width, inputs }: Record<"outputs" | "width" | "inputs", number>,
  ): Uint32Array {
    for (const run of runs) run.part.readRows(run.first, run.count, ...this.placeOf(run, width));
    padRows(this.codes, rows, width / 16, inputs / 16);
    padRows(this.scales, rows, width / GROUP, inputs / GROUP);
    const codes = this.codes.subarray(0, (rows * inputs) / 16);
    if (this.backend.weights === "trits" && usesCodeThree(codes)) {
      throw new EngineError(
        "bad_checkpoint",
        `A matrix of ${outputs} x ${width} uses the 2-bit code 3, which stands for twice its scale, ` +
          "so this model cannot be held as trits. Use --weights 2bit.",
      );
    }
    return codes;
  }
}
