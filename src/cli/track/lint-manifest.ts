import { defineCommand } from "citty";
import { measureSurface } from "../../track/admin/byte-budget.ts";
import { manifestFaults, readManifest } from "../../track/admin/manifest.ts";
import { MANIFEST_FILE } from "../../track/track.ts";
import { EngineError } from "../../util/errors.ts";

/** Throws with every fault, or says how much of the budget is used. */
export function lintTree(base?: string): string {
  const manifest = readManifest(".");
  const surface = measureSurface(".", manifest, base);
  const faults = [...manifestFaults(".", manifest), ...surface.faults];
  if (faults.length > 0) {
    throw new EngineError(
      "bad_argument",
      [`The tree does not meet ${MANIFEST_FILE}. Correct these:`, ...faults].join("\n  "),
    );
  }
  const { maxTotalBytes } = manifest.editableSurfaceByteBudget;
  return `${surface.files} editable files hold ${surface.bytes} of ${maxTotalBytes} bytes`;
}

export default defineCommand({
  meta: {
    name: "lint-manifest",
    description: `Check ${MANIFEST_FILE} against the fixture, the tree and its byte budget`,
  },
  args: {
    base: {
      type: "string",
      valueHint: "COMMIT",
      description: "Also check the changes since this commit, as a submission",
    },
  },
  run({ args }): void {
    process.stdout.write(`ok: ${lintTree(args.base)}\n`);
  },
});
