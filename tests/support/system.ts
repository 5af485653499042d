import { describe } from "bun:test";

export const SYSTEM_SUITES = process.env.MLXFAST_SYSTEM_SUITES === "1";

/** Suites that compile executables or drive other programs. They run with MLXFAST_SYSTEM_SUITES=1. */
export function systemSuite(name, body) {
  if (SYSTEM_SUITES) describe(name, body);
  else describe.skip(`${name} (set MLXFAST_SYSTEM_SUITES=1)`, body);
}
