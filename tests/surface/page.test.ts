// The tables of lists/names.md against the code.

import { expect, test } from "bun:test";
import { VARIABLES } from "../../src/util/environment.ts";
import { commandTable, programTable } from "./offered/commands.ts";
import { exportTable } from "./offered/library.ts";
import { serverTable } from "./offered/server.ts";
import { tableOf } from "./page.ts";

const SLOW_MS = 120_000;

/** One line for each row and each item, so that a failure names just what differs. */
function linesOf(rows) {
  return Object.entries(rows).flatMap(([row, items]) => [row, ...items.map((item) => `${row}: ${item}`)]);
}

function expectSame(listed, offered) {
  const without = (lines, others) => lines.filter((line) => !others.includes(line));
  expect(without(listed, offered), "A PROMISE IS BROKEN. Put the code back").toEqual([]);
  expect(without(offered, listed), "These are new. Add them to lists/names.md").toEqual([]);
}

test.each([
  ["Executables and scripts", programTable],
  ["Commands", commandTable],
  ["The server", serverTable],
  ["The library", exportTable],
])(
  "%s: the code offers what lists/names.md lists",
  async (title, derive) => expectSame(linesOf(tableOf(title)), linesOf(await derive(tableOf(title)))),
  SLOW_MS,
);

test("the variables that the code may read are those that lists/names.md lists", () => {
  expectSame(Object.values(tableOf("Variables")).flat(), VARIABLES);
});
