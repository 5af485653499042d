// Writes the library's types as one file, so that a user's project never checks our sources under its own
// settings. It is committed, since an install from a git URL runs no script.

import { join } from "node:path";
import { build } from "rolldown";
import { dts } from "rolldown-plugin-dts";
import { replaceFile } from "../../src/util/replace-file.ts";
import { toolArguments } from "../native/arguments.ts";
import { ROOT } from "../native/target.ts";

export const DECLARATIONS = join(ROOT, "types/index.d.ts");

const PREAMBLE =
  '// Made from src/index.ts by `bun run declarations`.\n/// <reference lib="esnext.disposable" />\n';

export async function declarations(): Promise<string> {
  const { output } = await build({
    cwd: ROOT,
    input: join(ROOT, "src/index.ts"),
    external: /^[^./]/,
    treeshake: { moduleSideEffects: false },
    experimental: { attachDebugInfo: "none" },
    plugins: [dts({ cwd: ROOT, dtsOnly: true })],
    logLevel: "silent",
    write: false,
  });
  return PREAMBLE + output[0].code;
}

if (import.meta.main) {
  await toolArguments("Rewrites the library's types.");
  replaceFile(DECLARATIONS, await declarations(), {
    name: "a declaration file",
    ours: /^\/\/ Made from src/,
  });
}
