// A line of JSON for each local run. The file is only ever added to.

import { appendFileSync, existsSync } from "node:fs";
import { z } from "zod";
import { table } from "../../eval/speed-report.ts";
import { messageOf } from "../../util/errors.ts";
import { writing } from "../../util/files.ts";
import { refuseNewer } from "../../util/format-version.ts";
import { parseJson } from "../../util/json-file.ts";
import { readText } from "../../util/plain-text.ts";

export const HISTORY_FILE = "score-history.jsonl";
const VERSION = 1;

const Run = z.object({
  /** As it was when the run began. */
  tree: z.string().optional(),
  command: z.string(),
  decoder: z.string(),
  synthetic: z.boolean(),
  prefill_seconds_per_token: z.number().nullish(),
  decode_seconds_per_token: z.number().nullish(),
  result: z.string(),
});
export type Run = z.infer<typeof Run>;

const Entry = Run.extend({ time: z.string() });
type Entry = z.infer<typeof Entry>;

export function readHistory(path: string): Entry[] {
  const lines = existsSync(path) ? readText(path).split("\n") : [];
  return lines.flatMap((line, index) => {
    if (line.trim() === "") return [];
    const [bytes, source] = [Buffer.from(line), `Line ${index + 1} of ${path}`];
    const { version } = parseJson(bytes, source, z.object({ version: z.int() }), "bad_argument");
    refuseNewer(source, version, VERSION, "bad_argument");
    return [parseJson(bytes, source, Entry, "bad_argument")];
  });
}

/** A file that is not a history is left alone. That costs the run nothing but a note. */
export function addToHistory(path: string, run: Run, say: (line: string) => void): void {
  const entry = { version: VERSION, time: new Date().toISOString(), ...run };
  try {
    const lineBreak = readHistory(path).length > 0 && !readText(path).endsWith("\n") ? "\n" : "";
    writing(path, () => appendFileSync(path, `${lineBreak}${JSON.stringify(entry)}\n`));
  } catch (error) {
    say(`This run is not added to the history. ${messageOf(error)}`);
  }
}

export function formatHistory(entries: readonly Entry[]): string[] {
  const rate = (seconds?: number | null): string => (seconds ? (1 / seconds).toFixed(1) : "");
  const rows = entries.map((entry) => [
    entry.time.slice(0, 16).replace("T", " "),
    entry.tree ?? "",
    entry.command + (entry.synthetic ? ", synthetic" : ""),
    entry.decoder,
    rate(entry.prefill_seconds_per_token),
    rate(entry.decode_seconds_per_token),
    entry.result,
  ]);
  return table([["UTC", "tree", "run", "decoder", "prefill tok/s", "decode tok/s", "result"], ...rows]);
}
