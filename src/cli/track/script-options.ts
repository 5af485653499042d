import type { z } from "zod";
import { messageOf } from "../../util/errors.ts";
import { strictOptions } from "../options.ts";
import { UsageError } from "./script.ts";

/** Reads `--name value` options into `schema`. Those in `flags` take no value, and are true when given. */
export function parseScriptOptions<Schema extends z.ZodObject>(
  words: readonly string[],
  schema: Schema,
  { flags, status }: { flags: readonly string[]; status: number },
): z.infer<Schema> {
  const definitions = Object.keys(schema.shape).map((name) => [
    name,
    { type: flags.includes(name) ? "boolean" : "string" },
  ]);
  let options: string[];
  try {
    options = strictOptions(words, Object.fromEntries(definitions));
  } catch (error) {
    throw new UsageError(messageOf(error), status);
  }
  const given = Object.fromEntries(
    options.map((option) => {
      const [name, ...value] = option.slice(2).split("=");
      return [name, value.length > 0 ? value.join("=") : true];
    }),
  );
  const result = schema.safeParse(given);
  if (result.success) return result.data;
  const [{ path, message }] = result.error.issues;
  const name = String(path[0]);
  throw new UsageError(
    name in given ? `--${name} is "${given[name]}": ${message}.` : `--${name} is needed.`,
    status,
  );
}
