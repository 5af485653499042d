import { setDefaultTimeout } from "bun:test";

// A guard against hangs, not a measure of speed: some tests compile native code or run an emulator.
setDefaultTimeout(600_000);
