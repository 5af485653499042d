import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, renameSync, rmSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";

export const ROOT = resolve(import.meta.dir, "../..");

/** How to build one native library. */
export interface Target {
  /** Folders, from the root, whose files the library is made of. */
  readonly sources: readonly string[];
  /** Files to put in the scratch folder first, by name. */
  readonly generated: Readonly<Record<string, string>>;
  /** Run in order, in the scratch folder. They leave the library there under the name OUTPUT. */
  readonly commands: readonly (readonly string[])[];
  /** Whether all the commands but the last may run side by side. */
  readonly parallel?: boolean;
  /** What to try when a command fails. */
  readonly remedy?: string;
}

export const OUTPUT = "library";

/** Absolute paths of the files in a folder of the project and its subfolders, sorted by their names alone. */
export function filesIn(folder: string, extension = ""): string[] {
  return readdirSync(join(ROOT, folder), { withFileTypes: true, recursive: true })
    .filter((entry) => entry.isFile() && entry.name.endsWith(extension))
    .map((entry) => join(entry.parentPath, entry.name))
    .sort()
    .sort((a, b) => Number(basename(a) > basename(b)) - Number(basename(a) < basename(b)));
}

/** Sources count by their contents and not by where the checkout is, so a copy of it has the same fingerprint. */
function fingerprint({ sources, generated, commands }: Target): string {
  const recipe = sources.reduce(
    (text, folder) => text.replaceAll(join(ROOT, folder), folder),
    JSON.stringify([generated, commands]),
  );
  const hasher = new Bun.CryptoHasher("sha256").update(recipe);
  for (const file of sources.flatMap((folder) => filesIn(folder))) hasher.update(readFileSync(file));
  return hasher.digest("hex");
}

/** Waits for them all even if one fails, since their folder is then removed. */
async function runAll(commands: Target["commands"], cwd: string, remedy = ""): Promise<void> {
  const faults = await Promise.all(
    commands.map(async (command) => {
      const child = Bun.spawn([...command], { cwd, stderr: "pipe" });
      const [status, stdout, stderr] = await Promise.all([
        child.exited,
        child.stdout.text(),
        child.stderr.text(),
      ]);
      return status === 0 ? undefined : `${command[0]} failed:\n${stdout}${stderr}`;
    }),
  );
  const fault = faults.find(Boolean);
  if (fault) throw new Error(fault + remedy);
}

/** Builds `target` at `path` unless it is there and up to date. Returns whether it built. */
export async function ensureBuilt(target: Target, path: string): Promise<boolean> {
  const stamp = `${path}.stamp`;
  const wanted = fingerprint(target);
  if (existsSync(path) && existsSync(stamp) && readFileSync(stamp, "utf8") === wanted) return false;

  mkdirSync(dirname(path), { recursive: true });
  const scratch = mkdtempSync(`${path}.build-`);
  try {
    for (const [name, text] of Object.entries(target.generated)) await Bun.write(join(scratch, name), text);
    const { commands, parallel, remedy } = target;
    const together = parallel ? commands.length - 1 : 0;
    await runAll(commands.slice(0, together), scratch, remedy);
    for (const command of commands.slice(together)) await runAll([command], scratch, remedy);
    renameSync(join(scratch, OUTPUT), path);
    await Bun.write(stamp, wanted);
    return true;
  } finally {
    rmSync(scratch, { recursive: true, force: true });
  }
}
