import manifest from "../../../package.json";
import * as values from "../../../tools/bin/library.ts";
import { shapeOf } from "../shape.ts";
import { compiledTypes } from "./compiled.ts";

const INPUTS = /^(\w+Request|\w+Options|Message|Tool|ToolCall)$/;
/** A tool call goes both ways. */
const isOutput = (name) => name === "ToolCall" || !INPUTS.test(name);

async function shapeOfExports(wanted, tags) {
  const { library } = await compiledTypes();
  return shapeOf(Object.fromEntries(Object.entries(library).filter(([name]) => wanted(name))), tags);
}

export const libraryInputs = () => shapeOfExports((name) => INPUTS.test(name), ["type", "role"]);

export async function libraryOutputs() {
  const shape = await shapeOfExports(isOutput);
  // Those of every Error.
  return new Map([...shape].filter(([path]) => !/\.(stack|cause)$/.test(path)));
}

export async function exportTable() {
  const { library } = await compiledTypes();
  return {
    "Entry points": Object.keys(manifest.exports),
    Values: Object.keys(values),
    Types: Object.keys(library).filter((name) => !(name in values)),
  };
}
