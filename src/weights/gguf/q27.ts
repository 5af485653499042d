import { basename, dirname, extname, join } from "node:path";
import { z } from "zod";
import { EngineError } from "../../util/errors.ts";
import { InputFile, visibleEntries } from "../../util/files.ts";
import { parseJson, quote } from "../../util/json-file.ts";
import { ROTATION_PREFIX } from "../rotation.ts";
import { type Contents, extentsOf, type TensorEntry, TYPE_IDS } from "./block-file.ts";
import { Cursor, MAX_TENSORS } from "./cursor.ts";
import { MAX_ARRAY_ENTRIES } from "./header.ts";

export const Q27_MAGIC = "Q27F";

const TOKENIZER_MAGIC = "Q27T";
const VERSION = 1;
const ALIGNMENT = 256;

/** Second copies, for q27's own kernels, of what the file holds anyway. */
const COPIES = /^output_q4\.weight$|^hadamard_signs\.|\.(q4x|pf4)$/;

const metadataSchema = z.looseObject({ hadamard: z.looseObject({}).optional() });

/** A q27 file keeps the names and the model's keys of the GGUF that it was repacked from. */
export function readQ27Header(input: InputFile): Contents {
  const cursor = open(input, Q27_MAGIC);
  const length = cursor.count(4, "tensors", MAX_TENSORS);
  const size = cursor.unsigned(4);
  const json = cursor.next(size, (bytes, at) => bytes.subarray(at, at + size));
  const { hadamard = {}, ...keys } = parseJson(
    json,
    `The header of ${input.path}`,
    metadataSchema,
    "bad_checkpoint",
  );
  const rotation = Object.entries(hadamard).map(([key, value]) => [ROTATION_PREFIX + key, value]);
  const tensors = Array.from({ length }, () => readTensorEntry(input.path, cursor));
  const start = cursor.aligned(ALIGNMENT);
  return {
    format: "q27",
    metadata: { ...keys, ...Object.fromEntries(rotation) },
    tensors: tensors
      .filter(({ name }) => !COPIES.test(name))
      .map(({ offset, scalesOffset, ...tensor }) => ({
        ...tensor,
        offset: start + offset,
        scalesOffset: scalesOffset === undefined ? undefined : start + scalesOffset,
      })),
  };
}

/** The `.tok` file beside a q27 model, under the keys that a GGUF would have for it. */
export function readQ27Tokenizer(model: string): Contents["metadata"] {
  using input = new InputFile(findTokenizer(model), "bad_checkpoint");
  const cursor = open(input, TOKENIZER_MAGIC);
  const length = cursor.count(4, "tokens", MAX_ARRAY_ENTRIES);
  const [bos, eos] = [cursor.unsigned(4), cursor.unsigned(4)];
  const tokens = Array.from({ length }, () => cursor.text(2));
  const types = Array.from({ length }, () => cursor.unsigned(1));
  const merges = Array.from({ length: cursor.count(4, "merges", MAX_ARRAY_ENTRIES) }, () => cursor.text(2));
  return {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen35",
    "tokenizer.ggml.bos_token_id": bos,
    "tokenizer.ggml.eos_token_id": eos,
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": types,
    "tokenizer.ggml.merges": merges,
  };
}

function findTokenizer(model: string): string {
  const own = `${basename(model, extname(model))}.tok`;
  const names = visibleEntries(dirname(model)).filter((name) => name.endsWith(".tok"));
  if (names.includes(own) || names.length === 1)
    return join(dirname(model), names.includes(own) ? own : names[0]);
  throw new EngineError(
    "bad_checkpoint",
    `${model} holds no tokenizer, and there are ${names.length} .tok files beside it. Save its own as ${own}.`,
  );
}

function open(input: InputFile, magic: string): Cursor {
  const cursor = new Cursor(input);
  if (cursor.next(4, (bytes) => bytes.toString("latin1", 0, 4)) !== magic)
    throw cursor.damaged(`it does not start with ${quote(magic)}`);
  const version = cursor.unsigned(4);
  if (version === VERSION) return cursor;
  throw new EngineError(
    "unsupported_model",
    `${input.path} is in version ${version} of q27's format, but mlxfast reads version ${VERSION}. Use the GGUF ` +
      "that it was made from, in prism-ml/Ternary-Bonsai-2-27B-gguf.",
  );
}

function readTensorEntry(path: string, cursor: Cursor): TensorEntry {
  const name = cursor.name(2);
  const id = cursor.unsigned(1);
  const type = TYPE_IDS.q27[id] ?? id;
  const shape = cursor.dimensions(1, name);
  const [offset, bytes, scalesOffset, scaleBytes] = Array.from({ length: 4 }, () => cursor.unsigned(8));
  if (typeof type === "number") return { name, type, shape, offset };
  const entry = { name, type, shape, offset, ...(type === "F32" || type === "F16" ? {} : { scalesOffset }) };
  const [data, scales] = extentsOf(path, entry);
  if (data.bytes !== bytes || (scales?.bytes ?? 0) !== scaleBytes)
    throw cursor.damaged(
      `tensor ${name} has ${bytes} + ${scaleBytes} bytes, which is not ${type} ${quote(shape)}`,
    );
  return entry;
}
