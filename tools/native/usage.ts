import { asksForHelp } from "../../src/cli/options.ts";

/** Ends a program with its usage, if that was asked for or there are more than `most` arguments. */
export function checkArguments(usage: string, most = 0): void {
  const words = process.argv.slice(2);
  const asked = asksForHelp(words);
  if (!asked && words.length <= most) return;
  console[asked ? "log" : "error"](`Usage: ${usage}`);
  process.exit(asked ? 0 : 2);
}
