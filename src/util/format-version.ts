import { EngineError, type ErrorCode } from "./errors.ts";

/** Comes before a file's schema, which would report a later format as damage. */
export function refuseNewer(path: string, version: unknown, newest: number, code: ErrorCode): void {
  if (typeof version !== "number" || version <= newest) return;
  throw new EngineError(
    code,
    `${path}: its version is ${version}, but this mlxfast reads up to version ${newest}. Upgrade mlxfast.`,
  );
}
