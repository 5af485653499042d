// Checks out and builds the trees that are compared.

import { existsSync, mkdirSync } from "node:fs";
import { join, resolve } from "node:path";
import { refuseArgument } from "../../util/errors.ts";
import { git } from "../admin/git.ts";
import { WORKER_PATH } from "../judge/worker-process.ts";
import { outputOf, runInForeground } from "../processes.ts";

/** One place for every commit, so that kernels that have not changed are not compiled again. */
const REFERENCE_TREE = ".build/compare";
/** Each tree builds itself, with the Bun and the packages that it pins. */
const BUILD = "set -e; . tools/bootstrap.sh; bootstrap; bun tools/build.ts >&2";

export function commitOf(ref: string): string {
  return (
    outputOf(["git", "rev-parse", "--verify", "--quiet", "--end-of-options", `${ref}^{commit}`]) ??
    refuseArgument(`"${ref}" is not a commit of this checkout. Name a branch, a tag or a commit.`)
  );
}

/** Such as `1a2b3c4` or `1a2b3c4-dirty`. */
export function describeTree(): string | undefined {
  return outputOf(["git", "describe", "--always", "--dirty", "--exclude=*"]);
}

/** It is a repository of its own, so the checkout's branches, index and worktrees stay as they are. */
export function checkOut(commit: string): string {
  if (!existsSync(join(REFERENCE_TREE, ".git"))) {
    mkdirSync(REFERENCE_TREE, { recursive: true });
    git(REFERENCE_TREE, "init", "--quiet");
  }
  git(REFERENCE_TREE, "fetch", "--quiet", "--depth=1", "--no-tags", resolve("."), commit);
  const changed = git(REFERENCE_TREE, "status", "--porcelain", "--untracked-files=no");
  if (changed)
    refuseArgument(`Files in ${REFERENCE_TREE} have been edited. Move that folder away, or remove it.`);
  git(REFERENCE_TREE, "checkout", "--quiet", "--detach", commit);
  return REFERENCE_TREE;
}

/** Returns the tree's worker. */
export async function build(tree: string, name: string): Promise<string> {
  const status = await runInForeground(["bash", "-c", BUILD], { cwd: tree });
  if (status !== 0)
    refuseArgument(`The build of ${name} exited with status ${status}. See its messages above.`);
  return resolve(tree, WORKER_PATH);
}
