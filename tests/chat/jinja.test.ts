import { expect, test } from "bun:test";
import { Template } from "@huggingface/jinja";
import * as fc from "fast-check";
import { BoundedTemplate, MAX_SOURCE_LENGTH } from "../../src/chat/prompt/jinja.ts";
import { ChatTemplate } from "../../src/chat/prompt/template.ts";

const doubled = (start, times = 60, twice = "ns.x + ns.x") =>
  `{% set ns = namespace(x=${start}) %}{% for i in range(${times}) %}{% set ns.x = ${twice} %}{% endfor %}`;
const LONG = doubled("'x'", 15);
const TOO_LARGE = /characters in one value/;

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

test("the steps that are checked first give what the library gives, and run their arguments once", () => {
  const source =
    "{% set ns = namespace(n=0) %}{% macro width() %}{% set ns.n = ns.n + 1 %}{{ b }}{% endmacro %}" +
    "{{ [a.replace(b, width(), 2), a | replace(b, 'é', count=1), a.split(), a.split(b or ' ', 1), a[1::2]," +
    " a | indent(width(), blank=true), a | indent, [a, b] | join(width()), [a, b] | join, ns.n]" +
    " | tojson(indent=2, separators=(',', b)) }}{% filter indent(3) %}{{ a | tojson }}{% endfilter %}";
  const [ours, theirs] = [new BoundedTemplate(source), new Template(source)];
  const text = (maxLength) => fc.string({ unit: fc.constantFrom(..."ab \n🦩"), maxLength });
  const property = fc.property(fc.record({ a: text(12), b: text(2) }), (variables) => {
    expect(ours.render(variables)).toBe(theirs.render(variables));
  });
  fc.assert(property, { seed: 1 });
});

test.each([
  `${"{% for i in range(1000) %}".repeat(4)}${"{% endfor %}".repeat(4)}`,
  `{% for i in range(100000) %}${"{# Nothing here is evaluated. #}".repeat(5000)}{% endfor %}`,
])("slow template %# is stopped", (source) => {
  expect(() => new BoundedTemplate(source, { ms: 20, bytes: 2 ** 30 }).render({})).toThrow("limit of 0.02 s");
});

test("a template is stopped for the memory that it keeps, and not for what it has let go", () => {
  const limits = { ms: 600_000, bytes: 2 ** 24 };
  const render = (body) => new BoundedTemplate(doubled("'x'", 20) + body, limits).render({});
  const copy = "{% set copy = (ns.x ~ n) | upper %}";
  expect(render(`{% for n in range(100) %}${copy}{% endfor %}`)).toBe("");
  expect(() =>
    render(`{% macro f(n) %}${copy}{{ f(n + 1) if n < 1000 }}{{ copy[0] }}{% endmacro %}{{ f(0) }}`),
  ).toThrow("limit of 16 MiB of memory");
});

test.each([
  ["a long range", "{{ range(1000000000000) }}", TOO_LARGE],
  ["a doubled list", doubled("[0]"), TOO_LARGE],
  ["a doubled text", doubled("'x'"), TOO_LARGE],
  ["a list that shares its parts", doubled("[0]", 60, "[ns.x, ns.x]"), TOO_LARGE],
  [
    "a namespace that grows inside a list",
    `${LONG}{% set a = namespace() %}{% set long = ns.x %}${doubled("[a]", 15)}{% set a.x = long %}{{ ns.x }}`,
    TOO_LARGE,
  ],
  ["repeated output", `${LONG}{% for i in range(4000) %}{{ ns.x }}{% endfor %}`, TOO_LARGE],
  ["a replace filter", `${LONG}{{ (ns.x ~ ns.x) | replace('', ns.x) }}`, TOO_LARGE],
  ["a replace method", `${LONG}{% set f = (ns.x ~ ns.x)['rep' + 'lace'] %}{{ f('x', ns.x) }}`, TOO_LARGE],
  ["a wide join", `${LONG}{{ range(70000) | join(ns.x) }}`, TOO_LARGE],
  ["a wide indent", "{{ 'a\\nb' | indent(3000000000) }}", TOO_LARGE],
  ["wide JSON", "{{ [[1]] | tojson(indent=3000000000) }}", TOO_LARGE],
  ["a slice of a long text", `${doubled("'x'", 23)}{{ ns.x[:1] }}`, TOO_LARGE],
  ["a long source", " ".repeat(MAX_SOURCE_LENGTH + 1), /characters of source/],
  ["a range that stands still", "{{ range(0, 1, 0) }}", /step of a range is zero/],
  ["endless recursion", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", /call stack/],
])("a template with %s is refused on loading", (_, source, reason) => {
  expect(() => new ChatTemplate(source)).toThrow(reason);
});
