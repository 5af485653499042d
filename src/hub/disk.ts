import { existsSync, statfsSync, statSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { EngineError } from "../util/errors.ts";
import { formatBytes } from "../util/files.ts";

export interface DiskNeed {
  /** What will be written, for the message. */
  readonly what: string;
  /** Need not exist yet. */
  readonly directory: string;
  readonly bytes: number;
  /** The variable that sends it elsewhere. */
  readonly variable: string;
}

function nearestExisting(path: string): string {
  return existsSync(path) ? path : nearestExisting(dirname(path));
}

/** Refuses unless each disk has room for all that is bound for it. */
export function checkDisks(needs: readonly DiskNeed[]): void {
  const placed = needs
    .filter(({ bytes }) => bytes > 0)
    .map((need) => ({ ...need, anchor: nearestExisting(resolve(need.directory)) }));
  for (const group of Map.groupBy(placed, ({ anchor }) => statSync(anchor).dev).values()) {
    const { bavail, bsize } = statfsSync(group[0].anchor);
    const needed = group.reduce((sum, { bytes }) => sum + bytes, 0);
    if (needed <= bavail * bsize) continue;
    const parts = group.map(({ what, bytes }) => `${formatBytes(bytes)} for ${what}`).join(", ");
    const variables = [...new Set(group.map(({ variable }) => variable))].join(" or ");
    throw new EngineError(
      "io_failure",
      `The disk of ${group[0].anchor} has ${formatBytes(bavail * bsize)} free, but setup needs ${parts}. ` +
        `Free ${formatBytes(needed - bavail * bsize)}, or point ${variables} at another disk.`,
    );
  }
}
