import { statSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { flag } from "../hub/settings.ts";
import { environment } from "../util/environment.ts";
import { refuseArgument } from "../util/errors.ts";
import { IS_COMPILED } from "./self.ts";

const SOURCES = "{src,cpu,cuda,metal,dylib}/**/*.{ts,c,h,cu,cuh,metal,swift}";

/** A check or a timing of a checkout's old executable would be taken for one of its sources. */
export function refuseStaleBuild(): void {
  const folder = dirname(process.execPath);
  if (!IS_COMPILED || !folder.endsWith("/.build/release") || flag(environment, "MLXFAST_SKIP_SWIFT_BUILD"))
    return;
  const built = statSync(join(folder, ".stamp"), { throwIfNoEntry: false })?.mtimeMs;
  if (built === undefined) return;
  for (const path of new Bun.Glob(SOURCES).scanSync({ cwd: resolve(folder, "../.."), absolute: true })) {
    // A time in the future comes from another machine's clock, and no build would ever pass it.
    const { mtimeMs } = statSync(path);
    if (mtimeMs > built && mtimeMs <= Date.now() + 1) {
      refuseArgument(`${path} has changed since this executable was built. Run \`bun run build\` first.`);
    }
  }
}
