// Ways to damage a sound input, for fuzzing.

import * as fc from "fast-check";
import { EngineError } from "../../src/util/errors.ts";

const EDGES = [0, -1, 1, 3, 0.5, 1e-300, 2 ** 16, 2 ** 31, 2 ** 32, 2 ** 53 - 1, 1e300];
const WORDS = ["", "constructor", "__proto__", "length", "\0", "\ud800", "\x1b[2J", "../x"];

function pathsOf(value, path = []) {
  if (typeof value !== "object" || value === null) return [path];
  // The entries of a long list are alike.
  const entries = Object.entries(value);
  const some =
    entries.length > 64 || Array.isArray(value)
      ? [...entries.slice(0, 4), ...entries.slice(4).slice(-1)]
      : entries;
  return [path, ...some.flatMap(([key, item]) => pathsOf(item, [...path, key]))];
}

/** The text of `sample` with up to `most` values replaced or left out. `known` are values of the format's own. */
export function damagedJson(sample, { known = [], most = 2 } = {}) {
  const replacement = fc.oneof(
    fc.constantFrom(...EDGES),
    fc.constantFrom(undefined, null, true, [], {}, ...WORDS, ...known),
    fc.jsonValue({ maxDepth: 2 }),
  );
  const edit = fc.tuple(fc.noBias(fc.constantFrom(...pathsOf({ sample }).slice(1))), replacement);
  return fc.array(edit, { minLength: 1, maxLength: most }).map((edits) => {
    const root = structuredClone({ sample });
    for (const [path, value] of edits) {
      const parent = path.slice(0, -1).reduce((item, key) => item?.[key], root);
      if (typeof parent === "object" && parent) parent[path.at(-1)] = structuredClone(value);
    }
    return JSON.stringify(root.sample) ?? "";
  });
}

/** `sample` with up to three short runs of its first `within` bytes replaced, dropped or added to. */
export function damagedBytes(sample, within = sample.length) {
  const splice = fc.tuple(fc.noBias(fc.nat(within - 1)), fc.nat(4), fc.uint8Array({ maxLength: 4 }));
  return fc
    .array(splice, { minLength: 1, maxLength: 3 })
    .map((splices) =>
      splices.reduce(
        (bytes, [at, gone, added]) =>
          Buffer.concat([bytes.subarray(0, at), added, bytes.subarray(at + gone)]),
        Buffer.from(sample),
      ),
    );
}

/** Each input must be taken or get an EngineError, of `code` if one is given, and both must happen. */
export async function takenOrRefused(inputs, numRuns, use, code = undefined) {
  const outcomes = new Set();
  const property = fc.asyncProperty(inputs, async (input) => {
    try {
      await use(input);
      outcomes.add("taken");
    } catch (error) {
      if (!(error instanceof EngineError) || (code && error.code !== code)) throw error;
      outcomes.add("refused");
    }
  });
  await fc.assert(property, { seed: 1, numRuns });
  if (outcomes.size < 2) throw new Error(`Every input was ${[...outcomes]}.`);
}
