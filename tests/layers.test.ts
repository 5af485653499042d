import { expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";

const SOURCE = resolve(import.meta.dir, "../src");

/** A folder may import from those before it. */
const ORDER = [
  "errors.ts",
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
  "bench",
  "setup",
  "runtime",
  "server",
  "index.ts",
  "cli",
];

test("imports run one way", () => {
  const transpiler = new Bun.Transpiler({ loader: "ts" });
  const layerOf = (file) => ORDER.indexOf(file.split("/")[0]);
  const wrong = [...new Bun.Glob("**/*.ts").scanSync(SOURCE)].flatMap((file) => {
    if (layerOf(file) < 0) return [`${file} is in no layer`];
    const code = readFileSync(join(SOURCE, file), "utf8")
      .replace(/^#!.*/, "")
      .replaceAll("import type", "import");
    return transpiler
      .scanImports(code)
      .filter(({ path }) => path.startsWith(".") && layerOf(join(dirname(file), path)) > layerOf(file))
      .map(({ path }) => `${file} imports ${path}`);
  });
  expect(wrong).toEqual([]);
});
