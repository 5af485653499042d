import type { Case } from "../graph/conformance/case.ts";
import type { Op } from "../graph/ops.ts";
import type { Settling } from "../graph/settling.ts";
import type { DenseMatrix, Matrix, Phase, Region, Rotated, Tensor, WeightLayout } from "../graph/tensor.ts";
import type { Bound, Launch, Lowered, Shape } from "./launch.ts";

export interface LoweringOptions {
  readonly weights: WeightLayout;
}

/** How a device finds out whether a loaded matrix is `foldable`. */
export interface Survey {
  /** What it keeps of each row, after the weights in the matrix's buffer. */
  readonly rowBytes: number;
  /** Sets the word at `refused` unless the matrix is foldable. */
  launch(matrix: Matrix, refused: Region): Launch;
}

/** A device's own layout for dense matrices of 4 and 8 bits, which is all in their `data`. */
export interface AffineLayout {
  bytes(form: Pick<DenseMatrix, "outputs" | "inputs" | "bits">): number;
  /** `from` has a source's rows, in BF16 or in the bits of `to`. */
  repack(from: DenseMatrix, to: DenseMatrix): Launch;
}

/** All that differs between devices on this side of the ABI: layouts, kernel choice and launch sizes. */
export interface Lowering {
  /** A matrix is padded with zero rows to a multiple of this, which is even. Its weights take `ternaryBytes`. */
  readonly rowTile: number;
  /** Its rows are padded with zero weights to a multiple of this many inputs. */
  readonly inputTile: number;
  readonly prefillRows: number;
  /** The default is AT_ONCE. */
  readonly settling?: Settling;
  prefillMatchesDecode?(headDim: number): boolean;
  bucket(rows: number, phase: Phase): number;
  rotatedBytes(x: Rotated): number;
  /** The launch size of the `repack` and `repack_trits` kernels. */
  repackShape(rows: number, inputs: number): Shape;
  /** The launch that moves `rows` rows of BF16 or F16 weights into the device's layout. */
  repackHalves(bound: Bound, rows: number, inputs: number, packed: boolean): Launch;
  /** Whether a matrix of BF16 weights is `packed`. */
  readonly packsBf16?: boolean;
  readonly survey?: Survey;
  readonly affine?: AffineLayout;
  /** The launch size of the `probe` kernel. */
  probeShape(kibibytes: number): Shape;
  /** Cases for `doctor` that reach launches which the shared suite does not. */
  readonly checks?: readonly Case[];
  /** One entry for each op, in the order in which their launches run. The host reads `outputs` afterwards. */
  lower(ops: readonly Op[], outputs?: readonly Tensor[]): Lowered[];
}
