import { lstatSync, readdirSync, readFileSync, readlinkSync } from "node:fs";
import { join } from "node:path";

/** Every entry below `root` with its mode and its content or target. Links are not followed. */
export function snapshot(root, folder = "") {
  return Object.fromEntries(
    readdirSync(join(root, folder)).flatMap((entry) => {
      const [name, path] = [join(folder, entry), join(root, folder, entry)];
      const status = lstatSync(path);
      const content = status.isFile()
        ? Bun.hash(readFileSync(path))
        : status.isSymbolicLink() && readlinkSync(path);
      const below = status.isDirectory() ? Object.entries(snapshot(root, name)) : [];
      return [[name, `${status.mode.toString(8)} ${content}`], ...below];
    }),
  );
}
