import { bytesOf } from "../../util/files.ts";
import { GROUP, type HalfSource } from "../../weights/types.ts";
import {
  type Backend,
  type HostArray,
  type MatrixSource,
  type MemoryUse,
  type OpTime,
  type Program,
  shapeOf,
  upload,
} from "../backend.ts";
import type { Graph } from "../graph.ts";
import type { Op } from "../ops.ts";
import { AT_ONCE } from "../settling.ts";
import type { DeviceBuffer, HalfMatrix, Matrix, Region } from "../tensor.ts";
import { ternaryBytes } from "../traffic.ts";
import { attention, windowAttention } from "./attention.ts";
import { deltaNet } from "./delta-net.ts";
import { accept, blockConv, chain, denseMatmul, norm } from "./draft.ts";
import { halfEmbed, halfMatmul, widened } from "./half.ts";
import { embed, matmul, matrixViews, normProject, rotate } from "./linear.ts";
import { HostBuffer, Values, view } from "./memory.ts";
import { sample } from "./sample.ts";
import { copyRows, topK } from "./select.ts";
import { layerNorm, linear, patchAttention } from "./vision.ts";

type Definitions = { [K in Op["kind"]]: (op: Extract<Op, { kind: K }>, values: Values) => void };

const DEFINITIONS: Definitions = {
  embed,
  rotate,
  matmul,
  halfEmbed,
  halfMatmul,
  normProject,
  deltaNet,
  attention,
  copyRows,
  topK,
  sample,
  norm,
  denseMatmul,
  blockConv,
  windowAttention,
  chain,
  accept,
  layerNorm,
  linear,
  patchAttention,
};

function fill<T extends HostArray>(into: T, from: Uint8Array): T {
  bytesOf(into).set(from.subarray(0, into.byteLength));
  return into;
}

/** Runs the ops' definitions in plain TypeScript. Slow; it is what real back ends are held to. */
export class ReferenceBackend implements Backend {
  readonly name = "reference";
  readonly device = "TypeScript reference ops";
  readonly precision = "exact";
  readonly weights = "2bit";
  readonly prefillRows = 64;
  readonly settling = AT_ONCE;
  readonly queues = false;
  private allocated = 0;

  bucket(rows: number): number {
    return rows;
  }

  allocate(bytes: number): DeviceBuffer {
    this.allocated += bytes;
    return new HostBuffer(bytes);
  }

  write(to: Region, data: HostArray): void {
    view(Uint8Array, to).set(bytesOf(data));
  }

  read<T extends HostArray>(from: Region, into: T): T {
    return fill(into, view(Uint8Array, from));
  }

  copy(from: Region, to: Region, bytes: number): void {
    this.write(to, view(Uint8Array, from).subarray(0, bytes));
  }

  loadMatrix(source: MatrixSource): Matrix {
    const { parts, ...shape } = shapeOf(source);
    const buffer = this.allocate(ternaryBytes(shape.outputs, shape.inputs));
    const matrix = { ...shape, buffer, layout: this.weights } as const;
    const { codes, scales } = matrixViews(matrix);
    const scaleBits = new Uint16Array(scales.buffer, scales.byteOffset);
    let row = 0;
    for (const part of parts) {
      const [begin, end] = [row * part.inputs, (row + part.outputs) * part.inputs];
      const partScales = scaleBits.subarray(begin / GROUP, end / GROUP);
      part.readRows(0, part.outputs, codes.subarray(begin / 16, end / 16), partScales);
      row += part.outputs;
    }
    return matrix;
  }

  loadHalfMatrix(source: MatrixSource<HalfSource>): HalfMatrix {
    const { parts, ...shape } = shapeOf(source);
    return { ...shape, buffer: upload(this, widened(parts)) };
  }

  compile({ ops }: Graph): Program {
    const values = new Values();
    const profile = (): OpTime[] =>
      ops.map((op) => {
        const began = performance.now();
        (DEFINITIONS[op.kind] as (op: Op, values: Values) => void)(op, values);
        return { op, milliseconds: performance.now() - began };
      });
    return {
      launches: ops.length,
      write: (input, data, firstRow = 0) =>
        bytesOf(values.all(input)).set(bytesOf(data), 4 * firstRow * input.width),
      submit: () => void profile(),
      wait: () => {},
      run: () => void profile(),
      profile,
      read: (output, into, firstRow = 0) =>
        fill(into, bytesOf(values.all(output).subarray(firstRow * output.width))),
      keep: (output, row, to) => this.write(to, values.row(output, row)),
      [Symbol.dispose]: () => {},
    };
  }

  memory(): MemoryUse {
    return { allocated: this.allocated, peak: this.allocated };
  }

  [Symbol.dispose](): void {}
}
