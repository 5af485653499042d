import { expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";

const SOURCE = resolve(import.meta.dir, "../src");

/** A folder may import from those before it. */
const ORDER = [
  "errors.ts",
  "environment.ts",
  "bounded-cache.ts",
  "checkpoint",
  "graph",
  "synthetic",
  "model",
  "drafters",
  "engine",
  "conformance",
  "backends",
  "images",
  "chat",
  "protocol",
  "measure",
  "bench",
  "setup",
  "runtime",
  "server",
  "index.ts",
  "cli",
];

/** The only code outside src/ that it may import: the library builds its kernels on first use. */
const EXCEPTION = "index.ts imports ../tools/bin/first-run.ts";

/** Read from the text, because a transpiler drops the imports of types. */
const RELATIVE_IMPORT = /\b(?:from|import|require)\s*\(?\s*["'`](\.\.?\/[^"'`]*)/g;

const layerOf = (path) => ORDER.indexOf(path.split("/")[0]);

function faultsIn(file, code) {
  if (layerOf(file) < 0) return [`${file} is in no layer`];
  const isAllowed = (path) =>
    path.startsWith("../") ? /\.(json|sha256|txt)$/.test(path) : layerOf(path) <= layerOf(file);
  return [...code.matchAll(RELATIVE_IMPORT)]
    .map(([, path]) => join(dirname(file), path))
    .filter((path) => !isAllowed(path))
    .map((path) => `${file} imports ${path}`);
}

test("imports run one way", () => {
  const files = [...new Bun.Glob("**/*.ts").scanSync(SOURCE)];
  const faults = files.flatMap((file) => faultsIn(file, readFileSync(join(SOURCE, file), "utf8")));
  expect(faults).toEqual([EXCEPTION]);
});

test.each([
  'import { a } from "PATH";',
  'import {\n  type A,\n} from "PATH";',
  'import type { A } from "PATH";',
  'import "PATH";',
  'export type { A } from "PATH";',
  'export * from "PATH";',
  'const a = await import(\n  "PATH"\n);',
  'type A = import("PATH").A;',
  'const a = require("PATH");',
])("%j is caught only when it points the wrong way", (form) => {
  const faultsOf = (path) => faultsIn("model/a.ts", form.replace("PATH", path));
  expect(faultsOf("../engine/b.ts")).toEqual(["model/a.ts imports engine/b.ts"]);
  expect(faultsOf("../../tools/b.ts")).toEqual(["model/a.ts imports ../tools/b.ts"]);
  expect(faultsOf("../graph/b.ts")).toEqual([]);
});
