import { createRequire } from "node:module";
import type * as Library from "@mlc-ai/web-xgrammar";

export type Xgrammar = typeof Library & {
  /** Why the instance last aborted. */
  complaint(): string;
};

/**
 * A new instance, with wasm memory of its own. xgrammar answers a schema that it cannot read by printing the
 * reason and aborting, which leaves its stack and heap damaged. An imported module could not be replaced after
 * that, nor its printing caught, so the package's script is run here as a function.
 */
export async function loadXgrammar(): Promise<Xgrammar> {
  const script: unknown = (await import("@mlc-ai/web-xgrammar", { with: { type: "text" } })).default;
  let complaint = "";
  const print = (line: string) => {
    complaint = /^\[FATAL\] \S+ (?:Check failed: .*? is false: )?(.*)/.exec(line)?.[1] ?? complaint;
  };
  const exports = { complaint: () => complaint };
  const scope = {
    exports,
    module: { exports },
    require: createRequire(process.execPath),
    __filename: process.execPath,
    console: { log: print, error: print, warn: print },
  };
  new Function(...Object.keys(scope), String(script))(...Object.values(scope));
  return exports as Xgrammar;
}
