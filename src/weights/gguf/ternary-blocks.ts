import { EngineError } from "../../util/errors.ts";
import { F16_EXPONENT } from "../floats.ts";
import { CODES_PER_WORD } from "../inventory.ts";
import { GROUP } from "../types.ts";
import { BLOCKS, type Blocks, type BlockTensor, damaged } from "./block-file.ts";

/** Fills one scale and eight words of codes for each group. Returns the first group that has none, or -1. */
type Decoder = (blocks: Blocks, codes: Int32Array, scales: Uint16Array) => number;

const WORDS = GROUP / CODES_PER_WORD;
/** Sixteen weights of zero. */
const ZEROS = 0x55555555;
const LOW_NIBBLES = 0x0f0f0f0f;
const NOT_TERNARY = -1;

const DECODERS = {
  PQ2_0: decodePq2,
  PTQ1_0: decodePtq1,
  Q2_0: decodeQ2,
  T2_G128: decodeT2,
  T3_G128: byteDecoder(BLOCKS.T3_G128.bytes, 5, (byte, i) =>
    byte < 243 ? Math.floor(byte / 3 ** i) % 3 : -1,
  ),
  Q4_G64: byteDecoder(GROUP / 2, 2, (byte, i) => ((byte >> (4 * i)) & 15) - 7),
  Q8_G128: byteDecoder(GROUP, 1, (byte) => ((byte << 24) >> 24) + 1),
} satisfies Record<string, Decoder>;

export type TernaryType = keyof typeof DECODERS;
export const TERNARY_TYPES = Object.keys(DECODERS) as TernaryType[];

/** Fills all of `scales`, and their codes, from group `first` of a tensor. */
export function readGroups(
  tensor: BlockTensor<TernaryType>,
  first: number,
  codes: Uint32Array,
  scales: Uint16Array,
): void {
  const { file, name, type, shape } = tensor;
  file.read(tensor, first * GROUP, scales.length * GROUP, (blocks, done, weights) => {
    const [start, groups] = [done / GROUP, weights / GROUP];
    const placeOf = (index: number): string => {
      const [group, perRow] = [first + start + index, shape[1] / GROUP];
      return `row ${Math.floor(group / perRow)}, group ${group % perRow}`;
    };
    const piece = scales.subarray(start, start + groups);
    const words = new Int32Array(codes.buffer, codes.byteOffset + 4 * WORDS * start, WORDS * groups);
    const foreign = DECODERS[type](blocks, words, piece);
    if (foreign >= 0) {
      throw new EngineError(
        "unsupported_model",
        `${file.path}: tensor ${name} (${type}) is not ternary with one scale for each ${GROUP} weights at ` +
          `${placeOf(foreign)}. Use the PQ2_0 or PTQ1_0 edition.`,
      );
    }
    const infinite = firstInfinite(piece);
    if (infinite >= 0) throw damaged(file.path, `tensor ${name} has no finite scale at ${placeOf(infinite)}`);
  });
}

function firstInfinite(scales: Uint16Array): number {
  for (let i = 0; i < scales.length; i++) if ((scales[i] & F16_EXPONENT) === F16_EXPONENT) return i;
  return -1;
}

/** The scale, then the codes as the MLX checkpoint has them. */
function decodePq2({ data }: Blocks, codes: Int32Array, scales: Uint16Array): number {
  const view = new DataView(data.buffer, data.byteOffset, data.length);
  for (let group = 0, at = 0, word = 0; group < scales.length; group++, at += 34, word += WORDS) {
    scales[group] = view.getUint16(at, true);
    copyWords(view, at + 2, codes, word);
    copyWords(view, at + 18, codes, word + 4);
  }
  return -1;
}

/** As PQ2_0 in blocks of 64, so each group's scale comes twice. A half of zeros may have any. */
function decodeQ2({ data }: Blocks, codes: Int32Array, scales: Uint16Array): number {
  const view = new DataView(data.buffer, data.byteOffset, data.length);
  for (let group = 0, at = 0, word = 0; group < scales.length; group++, at += 36, word += WORDS) {
    copyWords(view, at + 2, codes, word);
    copyWords(view, at + 20, codes, word + 4);
    const scale = commonScale(view.getUint16(at, true), view.getUint16(at + 18, true), codes, word);
    if (scale === NOT_TERNARY) return group;
    scales[group] = scale;
  }
  return -1;
}

function copyWords(view: DataView, at: number, codes: Int32Array, word: number): void {
  codes[word] = view.getInt32(at, true);
  codes[word + 1] = view.getInt32(at + 4, true);
  codes[word + 2] = view.getInt32(at + 8, true);
  codes[word + 3] = view.getInt32(at + 12, true);
}

/** One scale for a group whose halves each have their own. Its codes start at `word`. */
function commonScale(low: number, high: number, codes: Int32Array, word: number): number {
  if (low === high || isZeros(codes, word + WORDS / 2)) return low;
  return isZeros(codes, word) ? high : NOT_TERNARY;
}

function isZeros(codes: Int32Array, word: number): boolean {
  return codes.subarray(word, word + WORDS / 2).every((value) => value === ZEROS);
}

let pairTable: Int32Array | undefined;

/**
 * The ten codes of two PTQ1_0 bytes, each a base-3 fraction of 256. The low nibble of byte n holds the two
 * digits n, and the lowest byte's high nibble holds the two fifth digits.
 */
function pairDigits(): Int32Array {
  const places = [0, 8, 16, 24, 4];
  const single = Int32Array.from({ length: 256 }, (_, byte) =>
    places.reduce((digits, place, n) => digits | (((((byte * 3 ** n) & 255) * 3) >> 8) << place), 0),
  );
  return Int32Array.from({ length: 1 << 16 }, (_, pair) => single[pair & 255] | (single[pair >> 8] << 2));
}

/**
 * Digit n of the m-th byte is weight 16n + m for the first 16 bytes, 80 + 8n + m for the next 8, and
 * 120 + 2n + m for the last 2. The scale follows. Four bytes give a word whose byte n holds their digits n,
 * so what remains is to transpose bytes.
 */
function decodePtq1({ data }: Blocks, codes: Int32Array, scales: Uint16Array): number {
  pairTable ??= pairDigits();
  const table = pairTable;
  const pairs = new Uint16Array(data.buffer, data.byteOffset, data.length / 2);
  for (let group = 0, at = 0, word = 0; group < scales.length; group++, at += 14, word += WORDS) {
    const a0 = table[pairs[at]];
    const a1 = table[pairs[at + 1]];
    const b0 = table[pairs[at + 2]];
    const b1 = table[pairs[at + 3]];
    const c0 = table[pairs[at + 4]];
    const c1 = table[pairs[at + 5]];
    const d0 = table[pairs[at + 6]];
    const d1 = table[pairs[at + 7]];
    const abEven = evenBytes(firstDigits(a0, a1), firstDigits(b0, b1));
    const abOdd = oddBytes(firstDigits(a0, a1), firstDigits(b0, b1));
    const cdEven = evenBytes(firstDigits(c0, c1), firstDigits(d0, d1));
    const cdOdd = oddBytes(firstDigits(c0, c1), firstDigits(d0, d1));
    codes[word] = lowHalves(abEven, cdEven);
    codes[word + 1] = lowHalves(abOdd, cdOdd);
    codes[word + 2] = highHalves(abEven, cdEven);
    codes[word + 3] = highHalves(abOdd, cdOdd);
    codes[word + 4] = fifthDigits(a0, a1, b0, b1) | (fifthDigits(c0, c1, d0, d1) << 16);

    const e0 = table[pairs[at + 8]];
    const e1 = table[pairs[at + 9]];
    const f0 = table[pairs[at + 10]];
    const f1 = table[pairs[at + 11]];
    const efEven = evenBytes(firstDigits(e0, e1), firstDigits(f0, f1));
    const efOdd = oddBytes(firstDigits(e0, e1), firstDigits(f0, f1));
    codes[word + 5] = lowHalves(efEven, efOdd);
    codes[word + 6] = highHalves(efEven, efOdd);
    const last = table[pairs[at + 12]] & LOW_NIBBLES;
    const folded = last | (last >> 4);
    codes[word + 7] = fifthDigits(e0, e1, f0, f1) | ((folded & 0xff) << 16) | ((folded & 0xff0000) << 8);
    scales[group] = pairs[at + 13];
  }
  return -1;
}

function firstDigits(low: number, high: number): number {
  return (low & LOW_NIBBLES) | ((high & LOW_NIBBLES) << 4);
}

function fifthDigits(a: number, b: number, c: number, d: number): number {
  return ((a & 0xf0) >> 4) | (b & 0xf0) | ((c & 0xf0) << 4) | ((d & 0xf0) << 8);
}

function evenBytes(a: number, b: number): number {
  return (a & 0x00ff00ff) | ((b & 0x00ff00ff) << 8);
}

function oddBytes(a: number, b: number): number {
  return ((a >> 8) & 0x00ff00ff) | (b & ~0x00ff00ff);
}

function lowHalves(a: number, b: number): number {
  return (a & 0xffff) | (b << 16);
}

function highHalves(a: number, b: number): number {
  return (a >>> 16) | (b & ~0xffff);
}

function decodeT2(blocks: Blocks, codes: Int32Array, scales: Uint16Array): number {
  codes.set(new Int32Array(blocks.data.buffer, blocks.data.byteOffset, codes.length));
  scales.set(blocks.scales);
  return -1;
}

/** For a type whose bytes hold `perByte` consecutive weights each. `codeOf` gives the i-th of a byte. */
function byteDecoder(
  groupBytes: number,
  perByte: number,
  codeOf: (byte: number, i: number) => number,
): Decoder {
  const table = Int32Array.from({ length: 256 }, (_, byte) => {
    const digits = Array.from({ length: perByte }, (_, i) => codeOf(byte, i));
    if (digits.some((code) => code < 0 || code > 2)) return NOT_TERNARY;
    return digits.reduce((bits, code, i) => bits | (code << (2 * i)), 0);
  });
  return (blocks, codes, scales) => unpackBytes(blocks, codes, scales, table, groupBytes, 2 * perByte);
}

function unpackBytes(
  { data, scales: stored }: Blocks,
  codes: Int32Array,
  scales: Uint16Array,
  table: Int32Array,
  groupBytes: number,
  bitsPerByte: number,
): number {
  const halved = stored.length > scales.length;
  for (let group = 0, word = 0; group < scales.length; group++) {
    let [pending, bits, all] = [0, 0, 0];
    for (let at = group * groupBytes, end = at + groupBytes; at < end; at++) {
      const entry = table[data[at]];
      all |= entry;
      pending |= entry << bits;
      bits += bitsPerByte;
      if (bits < 32) continue;
      codes[word++] = pending;
      bits -= 32;
      pending = entry >> (bitsPerByte - bits);
    }
    const scale = halved
      ? commonScale(stored[2 * group], stored[2 * group + 1], codes, word - WORDS)
      : stored[group];
    if (all === NOT_TERNARY || scale === NOT_TERNARY) return group;
    scales[group] = scale;
  }
  return -1;
}
