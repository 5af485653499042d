import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../../tools/native/target.ts";

export const read = (path) => readFileSync(join(ROOT, path), "utf8");
export const filesOf = (...globs) => globs.flatMap((glob) => [...new Bun.Glob(glob).scanSync(ROOT)]).sort();
export const found = (text, pattern) => [...new Set([...text.matchAll(pattern)].map(([, item]) => item))];
export const commandNamed = async (name) =>
  (await import(join(ROOT, filesOf(`src/cli/{commands,track}/**/${name}.ts`)[0]))).default;

export async function printedBy(work) {
  const { write } = process.stdout;
  let text = "";
  process.stdout.write = (piece) => {
    text += piece;
    return true;
  };
  try {
    await work();
  } finally {
    process.stdout.write = write;
  }
  return text;
}
