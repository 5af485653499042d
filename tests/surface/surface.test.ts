// docs/surface.md is the pin. Something new gets an entry there. A failure on something that is gone means that
// a promise was broken: put the code back.

import { expect, test } from "bun:test";
import * as code from "./derive.ts";
import { tableOf } from "./page.ts";

const SLOW_MS = 60_000;

const SECTIONS = {
  "Executables and scripts": code.programs,
  Commands: code.commands,
  "The server": code.server,
  "Request fields": code.requestFields,
  "The worker's protocol": code.protocol,
  "The library": code.library,
  "JSON output": code.outputs,
};

/** One line for each row and each item, so that a failure names just what differs. */
function linesOf(rows) {
  return Object.entries(rows).flatMap(([row, items]) => [row, ...items.map((item) => `${row}: ${item}`)]);
}

function expectSame(listed, offered) {
  expect(listed).not.toBeEmpty();
  expect({
    listedButGone: listed.filter((line) => !offered.includes(line)),
    offeredButUnlisted: offered.filter((line) => !listed.includes(line)),
  }).toEqual({ listedButGone: [], offeredButUnlisted: [] });
}

test.each(Object.keys(SECTIONS))(
  "%s: the code offers what docs/surface.md lists",
  async (title) => expectSame(linesOf(tableOf(title)), linesOf(await SECTIONS[title]())),
  SLOW_MS,
);

test("the code reads the variables that docs/surface.md lists", () => {
  expectSame(Object.values(tableOf("Variables")).flat(), code.variables());
});
