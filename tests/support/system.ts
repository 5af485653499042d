import { describe, setDefaultTimeout } from "bun:test";

const HANG_MS = 600_000;

/** Suites that compile executables or drive other programs. They run with MLXFAST_SYSTEM_SUITES=1. */
export function systemSuite(name, body) {
  setDefaultTimeout(HANG_MS);
  if (process.env.MLXFAST_SYSTEM_SUITES === "1") describe(name, body);
  else describe.skip(`${name} (set MLXFAST_SYSTEM_SUITES=1)`, body);
}
