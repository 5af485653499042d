// The files in lists/ are promises. If one is broken, put the code back. To list what is new, which adds and
// never removes: MLXFAST_UPDATE_SURFACE=1 bun test tests/surface

import { expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { changesOf, formatShape, parseShape } from "./changes.ts";
import { commandLines } from "./offered/commands.ts";
import { libraryInputs, libraryOutputs } from "./offered/library.ts";
import { jsonOutputs } from "./offered/outputs.ts";
import { httpReplies, httpRequests } from "./offered/server.ts";
import { workerReplies, workerRequests } from "./offered/worker.ts";

setDefaultTimeout(120_000);

test.each([
  ["commands", "takes", commandLines],
  ["json-output", "gives", jsonOutputs],
  ["http-requests", "takes", httpRequests],
  ["http-replies", "gives", httpReplies],
  ["worker-requests", "takes", workerRequests],
  ["worker-replies", "gives", workerReplies],
  ["library-inputs", "takes", libraryInputs],
  ["library-outputs", "gives", libraryOutputs],
])("lists/%s.txt is what the product %s", async (name, side, derive) => {
  const path = join(import.meta.dir, "lists", `${name}.txt`);
  const offered = await derive();
  const { broken, added } = changesOf(parseShape(readFileSync(path, "utf8")), offered, side);
  expect(broken, "A PROMISE IS BROKEN. Put the code back").toEqual([]);
  if (process.env.MLXFAST_UPDATE_SURFACE === "1") writeFileSync(path, formatShape(offered));
  else expect(added, "These are new. List them with MLXFAST_UPDATE_SURFACE=1").toEqual([]);
});
