import { EngineError } from "../errors.ts";
import { type Dtype, elementCount, type StoredTensor } from "./safetensors.ts";

export const FLOAT_DTYPES: readonly Dtype[] = ["BF16", "F16", "F32"];

/** BF16 bit patterns as F32, which is exact. */
export function widenBf16(source: Uint16Array, target: Float32Array): void {
  const bits = new Int32Array(target.buffer, target.byteOffset, target.length);
  for (let i = 0; i < source.length; i++) bits[i] = source[i] << 16;
}

/** F32 as BF16 bit patterns, rounded to nearest even. */
export function roundToBf16(source: Float32Array, target: Uint16Array): Uint16Array {
  const bits = new Int32Array(source.buffer, source.byteOffset, source.length);
  for (let i = 0; i < bits.length; i++) target[i] = (bits[i] + 0x7fff + ((bits[i] >>> 16) & 1)) >>> 16;
  return target;
}

/** Fills `target` from element `start` of a tensor in one of FLOAT_DTYPES. Refuses what is not finite. */
export function readFloats(
  tensor: StoredTensor,
  start = 0,
  target: Float32Array = new Float32Array(elementCount(tensor)),
): Float32Array {
  const { file, name, dtype } = tensor;
  if (dtype === "F32") {
    file.readInto(name, 4 * start, target);
  } else {
    const halves = new Uint16Array(target.length);
    file.readInto(name, 2 * start, halves);
    if (dtype === "BF16") widenBf16(halves, target);
    else target.set(new Float16Array(halves.buffer));
  }
  for (let i = 0; i < target.length; i++) {
    if (Number.isFinite(target[i])) continue;
    throw new EngineError(
      "bad_checkpoint",
      `${file.path}: tensor ${name} has ${target[i]} at index ${start + i}. The file is damaged; download it again.`,
    );
  }
  return target;
}
