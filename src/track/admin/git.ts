import { EngineError } from "../../util/errors.ts";

/** The stdout of a git command that must succeed. */
export function git(root: string, ...args: string[]): string {
  if (!Bun.which("git")) throw new EngineError("bad_argument", "git is not on PATH. Install it.");
  const { success, stdout, stderr } = Bun.spawnSync(["git", "-C", root, ...args]);
  if (success) return stdout.toString();
  const message = `git ${args[0]} failed in ${root}: ${stderr.toString().trim()}. Use a checkout and a commit in it.`;
  throw new EngineError("bad_argument", message);
}

/** The entries of a git command that takes `-z`. */
export function gitList(root: string, command: string, ...args: string[]): string[] {
  return git(root, command, "-z", ...args)
    .split("\0")
    .filter(Boolean);
}
