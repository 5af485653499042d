import { EngineError } from "../util/errors.ts";
import { type Dtype, elementCount, type StoredTensor } from "./safetensors/file.ts";

export const FLOAT_DTYPES: readonly Dtype[] = ["BF16", "F16", "F32"];

/** All of these bits are set in an F16 that is not finite. */
export const F16_EXPONENT = 0x7c00;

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
  return checkFinite(tensor, target, start);
}

/** `values` are a tensor's from element `start`. */
export function checkFinite(
  { file, name }: { readonly file: { readonly path: string }; readonly name: string },
  values: Float32Array,
  start = 0,
): Float32Array {
  for (let i = 0; i < values.length; i++) {
    if (Number.isFinite(values[i])) continue;
    throw new EngineError(
      "bad_checkpoint",
      `${file.path}: tensor ${name} has ${values[i]} at index ${start + i}. The file is damaged; download it again.`,
    );
  }
  return values;
}

/** A whole tensor in one of FLOAT_DTYPES as F16 bit patterns. */
export function readHalves(tensor: StoredTensor): Uint16Array {
  const subject = `${tensor.file.path}: tensor ${tensor.name}`;
  if (tensor.dtype !== "F16") return checkHalves(subject, roundToF16(readFloats(tensor)));
  const halves = new Uint16Array(elementCount(tensor));
  tensor.file.readInto(tensor.name, 0, halves);
  return checkHalves(subject, halves);
}

export function roundToF16(values: Float32Array): Uint16Array {
  return new Uint16Array(new Float16Array(values).buffer);
}

/** Refuses F16 bit patterns that are not finite. `subject` names their file and tensor. */
export function checkHalves(subject: string, halves: Uint16Array): Uint16Array {
  for (let i = 0; i < halves.length; i++) {
    if ((halves[i] & F16_EXPONENT) !== F16_EXPONENT) continue;
    throw new EngineError(
      "bad_checkpoint",
      `${subject} has no finite F16 value at index ${i}. The file is damaged; download it again.`,
    );
  }
  return halves;
}
