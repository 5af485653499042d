import { denseSource, rowTerms, rowWords } from "./dense.ts";
import { AFFINE_GROUP, type DenseBits, type DenseSource } from "./drafter-types.ts";
import { roundToBf16, widenBf16 } from "./floats.ts";

/** Weights converted at a time: few enough that every pass over them finds them in the cache. */
const BATCH_WEIGHTS = 1 << 16;
/** MLX's floor on a scale, which keeps a constant group from dividing by zero. */
const MIN_SCALE = 1e-7;

/** `source` in affine groups of AFFINE_GROUP, converted as its rows are read. Never adds bits. */
export function quantized(source: DenseSource, bits: 4 | 8): DenseSource {
  if (source.bits <= bits) return source;
  return converted(source, bits, (values, data, terms) => quantize(values, bits, data, terms));
}

/** `source` with at least `bits` bits, so that it can be stacked with wider matrices. */
export function widened(source: DenseSource, bits: DenseBits): DenseSource {
  if (source.bits >= bits) return source;
  if (bits === 16) {
    return converted(source, bits, (values, data) => {
      roundToBf16(values, new Uint16Array(data.buffer, data.byteOffset, values.length));
    });
  }
  return denseSource("a widened matrix", { ...source, bits }, (first, count, data, terms) => {
    const nibbles = new Uint8Array(data.byteLength / 2);
    source.readRows(first, count, new Uint32Array(nibbles.buffer), terms);
    const codes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    for (let i = 0; i < codes.length; i++) codes[i] = (nibbles[i >> 1] >> (4 * (i & 1))) & 15;
  });
}

/** Rows as `readRows` gives them, into F32 `values`. */
export function dequantize(
  bits: DenseBits,
  data: Uint32Array,
  terms: Float32Array,
  values: Float32Array,
): void {
  if (bits === 16) {
    widenBf16(new Uint16Array(data.buffer, data.byteOffset, values.length), values);
    return;
  }
  const top = (1 << bits) - 1;
  for (let at = 0, word = 0, term = 0; at < values.length; term += 2) {
    const scale = terms[term];
    const bias = terms[term + 1];
    for (const end = at + AFFINE_GROUP; at < end; word++) {
      for (let shift = 0; shift < 32; shift += bits)
        values[at++] = scale * ((data[word] >>> shift) & top) + bias;
    }
  }
}

/**
 * F32 `values` into codes and terms, by MLX's rule: a group's extreme of the larger magnitude has code 0,
 * and the step is adjusted so that zero is also one of the levels.
 */
export function quantize(values: Float32Array, bits: 4 | 8, data: Uint32Array, terms: Float32Array): void {
  const top = (1 << bits) - 1;
  for (let at = 0, word = 0, term = 0; at < values.length; term += 2) {
    const end = at + AFFINE_GROUP;
    let low = values[at];
    let high = low;
    for (let i = at; i < end; i++) {
      low = Math.min(low, values[i]);
      high = Math.max(high, values[i]);
    }
    const step = Math.max((high - low) / top, MIN_SCALE);
    const edge = -low > high ? low : high;
    const stepsToZero = Math.round(Math.abs(edge) / step);
    const scale = Math.fround(stepsToZero === 0 ? step : -edge / stepsToZero);
    const bias = stepsToZero === 0 ? 0 : edge;
    terms[term] = scale;
    terms[term + 1] = bias;
    const inverse = 1 / scale;
    const offset = 0.5 - bias * inverse;
    for (; at < end; word++) {
      let packed = 0;
      for (let shift = 0; shift < 32; shift += bits)
        packed |= Math.min((values[at++] * inverse + offset) | 0, top) << shift;
      data[word] = packed;
    }
  }
}

/** A source of `bits` bits that decodes `source` to F32, a few rows at a time, and passes them to `encode`. */
function converted(
  source: DenseSource,
  bits: DenseBits,
  encode: (values: Float32Array, data: Uint32Array, terms: Float32Array) => void,
): DenseSource {
  const form = { outputs: source.outputs, inputs: source.inputs, bits };
  const batch = Math.ceil(BATCH_WEIGHTS / source.inputs);
  return denseSource("a converted matrix", form, (first, count, data, terms) => {
    const storedData = new Uint32Array(batch * rowWords(source));
    const storedTerms = new Float32Array(batch * rowTerms(source));
    const buffer = new Float32Array(batch * source.inputs);
    for (let done = 0; done < count; done += batch) {
      const rows = Math.min(batch, count - done);
      const values = buffer.subarray(0, rows * source.inputs);
      source.readRows(first + done, rows, storedData, storedTerms);
      dequantize(source.bits, storedData, storedTerms, values);
      encode(values, data.subarray(done * rowWords(form)), terms.subarray(done * rowTerms(form)));
    }
  });
}
