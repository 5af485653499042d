// Packs the built executables for this platform: bun tools/release.ts FOLDER

import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { z } from "zod";
import { name, version } from "../package.json";
import { messageOf } from "../src/util/errors.ts";
import { sha256 } from "../src/util/hashes.ts";
import { readJsonFile } from "../src/util/json-file.ts";
import { CHECKSUM_FILE, checkReplaceable, type FileKind, replaceFile } from "../src/util/replace-file.ts";
import { scratchFolder } from "../src/util/scratch.ts";
import { RELEASE_DIRECTORY } from "./build.ts";
import { toolArguments } from "./native/arguments.ts";
import { ROOT } from "./native/target.ts";

const Package = z.object({ dependencies: z.record(z.string(), z.string()).default({}) });

/** The packages that the one in `folder` needs at run time, directly or not. */
export function dependenciesOf(folder: string, found = new Set<string>()): Set<string> {
  const { dependencies } = readJsonFile(join(folder, "package.json"), Package, "bad_argument");
  for (const dependency of Object.keys(dependencies)) {
    if (!found.has(dependency)) dependenciesOf(join(ROOT, "node_modules", dependency), found.add(dependency));
  }
  return found;
}

function licenceOf(dependency: string): string {
  const folder = join(ROOT, "node_modules", dependency);
  const file = readdirSync(folder).find((entry) => /^licen[cs]e/i.test(entry));
  if (!file && JSON.parse(readFileSync(join(folder, "package.json"), "utf8")).license === "Apache-2.0")
    return `${dependency}\n\nIts package names the Apache License 2.0, which is in LICENSE.\n\n`;
  if (["@cfworker/json-schema", "@earendil-works/pi-tui"].includes(dependency))
    return `${dependency}\n\nNOTICE gives its MIT licence.\n\n`;
  if (!file) throw new Error(`${dependency} ships no licence file. Find its terms before releasing it.`);
  return `==== ${dependency} ====\n\n${readFileSync(join(folder, file), "utf8")}\n`;
}

export function archiveStem(platform: string): string {
  return `${name}-${version}-${platform}`;
}

/** Writes the archive and its .sha256 into `output`, and returns the archive's path. */
export function packRelease(output: string): string {
  const stem = archiveStem(`${process.platform}-${process.arch}`);
  const archive = `${stem}.tar.gz`;
  const path = resolve(output, archive);
  const checksum = `${path}.sha256`;
  const lineOf = (content: Buffer): string => `${sha256(content)}  ${archive}\n`;
  const ours = (content: Buffer): boolean =>
    existsSync(checksum) && readFileSync(checksum, "utf8") === lineOf(content);
  const archiveKind: FileKind = { name: "a release archive", elsewhere: "name another folder", ours };
  checkReplaceable(checksum, CHECKSUM_FILE);
  checkReplaceable(path, archiveKind);
  using scratch = scratchFolder(output);
  const folder = join(scratch.path, stem);
  mkdirSync(folder);
  for (const file of readdirSync(RELEASE_DIRECTORY).filter((entry) => !entry.startsWith("."))) {
    cpSync(join(RELEASE_DIRECTORY, file), join(folder, file), { verbatimSymlinks: true });
  }
  for (const file of ["LICENSE", "NOTICE", "README.md", "docs"]) {
    cpSync(join(ROOT, file), join(folder, file), { recursive: true });
  }
  writeFileSync(
    join(folder, "THIRD-PARTY-LICENSES"),
    [...dependenciesOf(ROOT)].sort().map(licenceOf).join(""),
  );
  const { success, stderr } = Bun.spawnSync(["tar", "-czf", archive, stem], { cwd: scratch.path });
  if (!success) throw new Error(`tar failed: ${stderr}`);
  const content = readFileSync(join(scratch.path, archive));
  replaceFile(path, content, archiveKind);
  replaceFile(checksum, lineOf(content), CHECKSUM_FILE);
  return path;
}

if (import.meta.main) {
  const args = {
    folder: { type: "positional", required: true, description: "Name a folder for the archive" },
  } as const;
  const { folder } = await toolArguments("Packs the built executables into FOLDER.", args, 1);
  try {
    process.stdout.write(`${packRelease(folder)}\n`);
  } catch (error) {
    process.stderr.write(`release: ${messageOf(error)}\n`);
    process.exitCode = 1;
  }
}
