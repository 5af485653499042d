import { expect, test } from "bun:test";
import { BoundedTemplate, MAX_SOURCE_LENGTH } from "../../src/chat/prompt/jinja.ts";
import { ChatTemplate } from "../../src/chat/prompt/template.ts";

const doubled = (start, times = 60, twice = "ns.x + ns.x") =>
  `{% set ns = namespace(x=${start}) %}{% for i in range(${times}) %}{% set ns.x = ${twice} %}{% endfor %}`;
const LONG = doubled("'x'", 15);

test.each([
  `${"{% for i in range(1000) %}".repeat(4)}${"{% endfor %}".repeat(4)}`,
  "{{ range(1000000000000) }}",
  doubled("[0]"),
  `${doubled("[0]", 60, "[ns.x, ns.x]")}{{ ns.x }}`,
])("slow template %# is stopped", (source) => {
  expect(() => new BoundedTemplate(source, 30).render({})).toThrow("limit of 30 ms");
});

test("a template is not blamed for time in which it did not run", () => {
  const pauses = [200, 0];
  const pause = () => Bun.sleepSync(pauses.shift() ?? 0);
  const template = new BoundedTemplate("{{ pause() }}{% for i in range(100) %}{% endfor %}done", 100);
  expect(template.render({ pause })).toBe("done");
  expect(pauses).toEqual([]);
});

test.each([
  ["a doubled text", doubled("'x'"), /Out of memory/],
  ["repeated output", `${LONG}{% for i in range(4000) %}{{ ns.x }}{% endfor %}`, /characters of output/],
  [
    "too much output for tools alone",
    `${LONG}{% for i in range(4000 if tools else 0) %}{{ ns.x }}{% endfor %}{% for m in messages %}{{ m.content }}{% endfor %}`,
    /characters of output/,
  ],
  ["a long source", " ".repeat(MAX_SOURCE_LENGTH + 1), /characters of source/],
  ["endless recursion", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", /call stack/],
])("a template with %s is refused on loading", (_, source, reason) => {
  expect(() => new ChatTemplate(source)).toThrow(reason);
});
