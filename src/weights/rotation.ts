import { existsSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { EngineError } from "../util/errors.ts";
import { bytesOf } from "../util/files.ts";
import { checkJson, readModelJson } from "../util/json-file.ts";
import { inconsistent, requireSameNames, requireSetting } from "./expectations.ts";
import { EMBEDDING, type PackedModule, packedTensors } from "./inventory.ts";
import { HADAMARD_BLOCK } from "./kernel-sizes.ts";
import type { StoredTensor } from "./safetensors/file.ts";

export const ROTATION_FILE = "hadamard.json";

/** Of every key, in that file and in a GGUF. */
export const ROTATION_PREFIX = "prism.hadamard.";

/** One vector of +1 and -1 for each input width. */
export type Signs = ReadonlyMap<number, Float32Array>;

const SETTINGS = {
  "prism.hadamard.version": 1,
  "prism.hadamard.block_size": HADAMARD_BLOCK,
  "prism.hadamard.transform": "normalized-sylvester-walsh-hadamard",
  "prism.hadamard.axis": "input-last-dimension",
  "prism.hadamard.sign_mode": "explicit",
  "prism.hadamard.gdn_v_grouped": true,
} as const;

const FORWARD = "prism.hadamard.weight_names";
const INVERSE = "prism.hadamard.inverse_weight_names";
const WIDTHS = "prism.hadamard.sign_widths";
const VALUES = "prism.hadamard.sign_values";

const manifestSchema = z.object({
  [FORWARD]: z.array(z.string()),
  [INVERSE]: z.array(z.string()),
  [WIDTHS]: z.array(z.int().positive()),
  [VALUES]: z.array(z.literal([1, -1])),
});

export function hasRotation(metadata: object): boolean {
  return Object.keys(metadata).some((key) => key.startsWith(ROTATION_PREFIX));
}

/** Reads `hadamard.json` and checks that it describes the rotation of exactly these modules. */
export function readRotation(directory: string, modules: readonly PackedModule[]): Signs {
  const path = join(directory, ROTATION_FILE);
  if (!existsSync(path)) {
    throw new EngineError(
      "bad_checkpoint",
      `${path} is missing. The weights are stored in a rotated basis and give nonsense without it. ` +
        "Fetch it from the same revision as the weights.",
    );
  }
  return checkRotation(path, readModelJson(path), modules);
}

/** As `readRotation`, for keys in memory. `nameOf` gives the name under which they list a module. */
export function checkRotation(
  path: string,
  json: Readonly<Record<string, unknown>>,
  modules: readonly PackedModule[],
  nameOf = weightName,
): Signs {
  for (const [key, value] of Object.entries(SETTINGS)) requireSetting(path, key, json[key], value);
  const manifest = checkJson(json, path, manifestSchema, "bad_checkpoint");
  for (const key of [FORWARD, INVERSE] as const)
    requireSameNames(path, key, manifest[key], weightNames(modules, nameOf)[key]);

  const signs = splitSigns(path, manifest[WIDTHS], manifest[VALUES]);
  const unsigned = modules.find(({ inputs }) => !signs.has(inputs));
  if (unsigned)
    throw inconsistent(path, `${WIDTHS} lacks ${unsigned.inputs}, the input width of ${unsigned.path}`);
  return signs;
}

/** A copy of the signs for `width` inputs. `path` names the model in an error. */
export function signsOf(path: string, signs: Signs, width: number): Float32Array {
  const vector = signs.get(width);
  if (!vector) throw new RangeError(`No module of ${path} has ${width} inputs.`);
  return vector.slice();
}

/** The content of `hadamard.json`. */
export function rotationManifest(modules: readonly PackedModule[], signs: Signs): Record<string, unknown> {
  return {
    ...SETTINGS,
    ...weightNames(modules, weightName),
    [WIDTHS]: [...signs.keys()],
    [VALUES]: [...signs.values()].flatMap((vector) => [...vector]),
  };
}

/** Each module stores its own copy of the signs. One that differs was rotated by another manifest. */
export function checkStoredSigns({ file, name }: StoredTensor, expected: Float32Array): void {
  const stored = file.floats(name);
  if (Buffer.compare(bytesOf(stored), bytesOf(expected)) === 0) return;
  const index = stored.findIndex((sign, i) => sign !== expected[i]);
  throw inconsistent(
    file.path,
    `tensor ${name} has ${stored[index]} at index ${index}, where ${ROTATION_FILE} has ${expected[index]}`,
  );
}

function weightName(module: PackedModule): string {
  return packedTensors(module).weight.name;
}

function weightNames(
  modules: readonly PackedModule[],
  nameOf: typeof weightName,
): Record<typeof FORWARD | typeof INVERSE, string[]> {
  return {
    [FORWARD]: modules.filter(({ path }) => path !== EMBEDDING).map(nameOf),
    [INVERSE]: modules.filter(({ path }) => path === EMBEDDING).map(nameOf),
  };
}

function splitSigns(path: string, widths: readonly number[], values: readonly number[]): Signs {
  const signs = new Map<number, Float32Array>();
  let start = 0;
  for (const width of widths) {
    if (signs.has(width)) throw inconsistent(path, `${WIDTHS} lists ${width} twice`);
    if (width % HADAMARD_BLOCK !== 0) {
      throw inconsistent(
        path,
        `${WIDTHS} lists ${width}, which is not a multiple of the block of ${HADAMARD_BLOCK}`,
      );
    }
    signs.set(width, new Float32Array(values.slice(start, start + width)));
    start += width;
  }
  if (start !== values.length) {
    throw inconsistent(path, `${VALUES} has ${values.length} signs, but the widths add up to ${start}`);
  }
  return signs;
}
