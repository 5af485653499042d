import { expect, test } from "bun:test";
import { Template } from "@huggingface/jinja";
import * as fc from "fast-check";
import { BoundedTemplate } from "../../src/chat/jinja.ts";
import { ChatTemplate } from "../../src/chat/template.ts";

const doubled = (start) =>
  `{% set ns = namespace(x=${start}) %}{% for i in range(60) %}{% set ns.x = ns.x + ns.x %}{% endfor %}`;

test("a template has the globals that the library gives it", () => {
  const source =
    "{{ [range(a), range(a, b), range(a, b, c), true, True, false, False, none, None] | tojson }}" +
    "{{ strftime_now('%Y') | length }}";
  const [ours, theirs] = [new BoundedTemplate(source), new Template(source)];
  const small = fc.integer({ min: -9, max: 9 });
  const property = fc.property(fc.record({ a: small, b: small, c: small.filter(Boolean) }), (variables) => {
    expect(ours.render(variables)).toBe(theirs.render(variables));
  });
  fc.assert(property, { seed: 1 });
});

test("a template that would run for days is stopped", () => {
  const source = `${"{% for i in range(1000) %}".repeat(4)}${"{% endfor %}".repeat(4)}`;
  expect(() => new BoundedTemplate(source, 20).render({})).toThrow("limit of 0.02 s");
});

test.each([
  ["{{ range(1000000000000) }}", /items in one list/],
  [doubled("[0]"), /items in one list/],
  [doubled("'x'"), /characters in one text/],
  ["{{ range(0, 1, 0) }}", /step of a range is zero/],
  ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", /call stack/],
])("the template %s is refused on loading", (source, reason) => {
  expect(() => new ChatTemplate(source)).toThrow(reason);
});
