// Gives a kernel arguments that are wrong on purpose, which the sanitized library must report.
// bun tools/sanitize/planted-fault.ts none|overrun|misaligned

import { bind, launch } from "../../src/backends/launch.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { PARAMS } from "../../src/backends/params.ts";

const WORDS = 100;
const fault = process.argv[2];

const device = new NativeDevice(findLibrary("cpu"), 1, "");
const [x, out] = [4 * WORDS, 8].map((bytes) => ({ handle: device.createBuffer(bytes), offset: 0 }));
const width = fault === "overrun" ? WORDS + 1 : WORDS - 1;
const absent = { x: undefined, partials: undefined, out: undefined };
const bound = bind(PARAMS.TopK, { ...absent, rows: 1, width, k: 1, slices: 1 });
const places = {
  x: { ...x, offset: fault === "misaligned" ? 1 : 0 },
  partials: { handle: 0n, offset: 0 },
  out,
};
const bindings = Object.keys(PARAMS.TopK.buffers).map((name) => places[name as keyof typeof places]);
device.run(device.createProgram([{ ...launch("top_k", bound, { grid: [1] }), bindings }]));
