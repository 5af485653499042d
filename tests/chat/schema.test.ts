import { expect, mock, spyOn, test } from "bun:test";
import Ajv from "ajv/dist/2020";
import * as fc from "fast-check";
import { Grammars } from "../../src/chat/grammar/grammar.ts";
import { constrainable } from "../../src/chat/grammar/output-schema.ts";
import { Vocabulary } from "../../src/chat/vocabulary.ts";
import { scriptedModel, textFolder, VOCABULARY } from "../support/scripted.ts";
import { assistant, eventsOf, joined, markup, replyTo, tokenizer, tool, user } from "./support.ts";

const ajv = new Ajv({ strict: false });
const vocabulary = new Vocabulary(textFolder(), VOCABULARY);
const grammars = new Grammars(vocabulary);
const [END] = VOCABULARY.stopTokens;
const STRING = { type: "string" };
const object = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const PET = object({ name: STRING, legs: { type: "integer", minimum: 0 } });
const CAT = '{"name": "Tom 🐈", "legs": 4}';

async function admits(schema, text) {
  using constraint = await grammars.constraint(constrainable(schema), "");
  return (
    tokenizer.encode(text).every((token) => constraint.allows(token) && constraint.take(token)) &&
    constraint.allows(END)
  );
}

test.each(["none", "medium"])(
  "the answer fits the schema, and the thought is free (effort %s)",
  async (effort) => {
    const thinking = effort === "none" ? "" : "No JSON {here";
    const reply = (answer) =>
      replyTo(thinking ? `${thinking}\n</think>\n\n${answer}` : answer, { effort, schema: PET });
    expect(await reply(CAT)).toEqual({ thinking, text: CAT, calls: [], reason: "end" });
    expect((await reply(`Sure!\n\`\`\`json\n${CAT}\n\`\`\``)).text).toBe(CAT);
    expect(ajv.validate(PET, JSON.parse((await reply("No.")).text))).toBe(true);
  },
);

test("the model is told the schema", async () => {
  const model = scriptedModel(CAT);
  await eventsOf(model, { effort: "none", schema: PET });
  expect(model.runner.prompts[0]).toContain(JSON.stringify(PET));
});

test("with tools too, the reply is a call or the JSON", async () => {
  const request = { schema: PET, tools: [tool("f")] };
  expect(await replyTo(`</think>${markup("f")}`, request)).toMatchObject({
    calls: [["f", {}]],
    reason: "tools",
  });
  expect(await replyTo(`</think>${CAT}`, request)).toMatchObject({ text: CAT, reason: "end" });
});

test("a continued answer goes on within the schema", async () => {
  const continuing = (text) => ({ schema: PET, continueLast: true, messages: [user("?"), assistant(text)] });
  expect((await replyTo(CAT.slice(9), continuing(CAT.slice(0, 9)))).text).toBe(CAT.slice(9));
  await expect(replyTo("", continuing("Sure"))).rejects.toThrow(/does not begin an answer/);
});

test("spaces cannot fill a reply", async () => {
  expect(await admits({}, `[${" ".repeat(100)}1]`)).toBe(true);
  expect(await admits({}, `[${" \n".repeat(100)}1]`)).toBe(false);
});

test("a range admits the numbers that ajv admits", async () => {
  const number = fc.oneof(
    fc.integer({ min: -130, max: 130 }),
    fc.integer({ min: -1300, max: 1300 }).map((n) => n / 100),
    fc.constant(0),
  );
  const keys = [
    fc.constantFrom("minimum", "exclusiveMinimum", "x"),
    fc.constantFrom("maximum", "exclusiveMaximum"),
  ];
  const type = fc.constantFrom("number", "integer");
  const property = fc.asyncProperty(
    type,
    ...keys,
    number,
    number,
    fc.array(number),
    async (type, lower, upper, a, b, others) => {
      const [low, high] = [Math.min(a, b), Math.max(a, b) + 2];
      const schema = { type, [lower]: low, [upper]: high };
      const fits = ajv.compile(schema);
      for (const value of [
        ...others,
        ...[low, high].flatMap((bound) => [bound, bound - 0.001, bound + 0.001, Math.ceil(bound)]),
      ]) {
        if (!String(value).includes("e"))
          expect([value, await admits(schema, String(value))]).toEqual([value, fits(value)]);
      }
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 60 });
});

test("choices that begin or end alike do not mix", async () => {
  const words = ["1", "2"].flatMap((a) =>
    ["", "1", "2"].flatMap((b) => ["", "1", "2"].map((c) => a + b + c)),
  );
  const property = fc.asyncProperty(
    fc.uniqueArray(fc.constantFrom(...words), { minLength: 2 }),
    async (some) => {
      for (const word of new Set(words)) {
        const listed = some.includes(word);
        expect(await admits({ enum: some }, `"${word}"`)).toBe(listed);
        expect(await admits({ enum: some.map(Number) }, word)).toBe(listed);
        expect(await admits({ pattern: `^(${some.join("|")})$` }, `"${word}"`)).toBe(listed);
      }
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 15 });
});

test("a pattern is matched against the string, not its JSON text", async () => {
  for (const pattern of ["^.$", "^[^a]$", "^\\S$", "^\\s$", "^\\w$", '^[a"]$', "^é$"]) {
    for (const letter of ["a", " ", '"', "\\", "\n", "é", "🦩"]) {
      const fits = new RegExp(pattern, "u").test(letter);
      expect([pattern, letter, await admits({ pattern }, JSON.stringify(letter))]).toEqual([
        pattern,
        letter,
        fits,
      ]);
    }
    for (const broken of ['"""', '"\n"', '"\\"']) expect(await admits({ pattern }, broken)).toBe(false);
  }
});

test("lengths and counts are exact", async () => {
  for (const [least, most] of [
    [0, 0],
    [0, 1],
    [3, 3],
    [2, 13],
    [5, undefined],
    [129, 300],
  ]) {
    for (const n of [0, least - 1, least, least + 1, most ?? 40, (most ?? 40) + 1].filter(
      (each) => each >= 0,
    )) {
      const fits = n >= least && n <= (most ?? n);
      const text = JSON.stringify([..."é\n🦩a".repeat(n)].slice(0, n).join(""));
      expect(await admits({ ...STRING, minLength: least, maxLength: most }, text)).toBe(fits);
      const list = { type: "array", items: { type: "null" }, minItems: least, maxItems: most };
      expect(await admits(list, JSON.stringify(Array(n).fill(null)))).toBe(fits);
    }
  }
});

test.each([
  PET,
  object({
    'a"b\\': { enum: ['x"y', "é", 1.5, null] },
    score: { type: ["number", "null"], minimum: 0, maximum: 1 },
  }),
  { type: "array", items: { ...STRING, minLength: 1, maxLength: 5 }, minItems: 1, maxItems: 3 },
  object({
    a: { ...STRING, pattern: "^.{2,4}$" },
    b: { pattern: "^[^a-z]{1,3}\\s\\S\\d{2}$" },
    c: { pattern: '^"\\\\\\W$' },
  }),
  { type: "object", required: ["unlisted"], properties: { never: false } },
  {
    $ref: "#/$defs/list",
    $defs: { list: { anyOf: [{ type: "null" }, object({ next: { $ref: "#/$defs/list" } })] } },
  },
  {
    type: "array",
    prefixItems: [{ type: "boolean" }, { type: "integer", exclusiveMaximum: -7 }],
    minItems: 2,
  },
])("whatever a random model says within schema %# passes ajv", async (schema) => {
  const draws = await fc.sample(fc.nat(), { seed: 1, numRuns: 2000 });
  const closers = [END, ...Buffer.from('"}],')];
  for (let run = 0; run < 5; run++) {
    using constraint = await grammars.constraint(constrainable(schema), "");
    const said = [];
    while (!VOCABULARY.stopTokens.includes(said.at(-1))) {
      const mask = constraint.allowed();
      const allowed = [...Array(VOCABULARY.vocab).keys()].filter((token) => (mask[token >> 5] >>> token) & 1);
      const probe = draws.pop() % VOCABULARY.vocab;
      expect(constraint.allows(probe)).toBe(allowed.includes(probe));
      const closer = draws.pop() % 3 === 0 ? closers.find((token) => allowed.includes(token)) : undefined;
      said.push(closer ?? allowed[draws.pop() % allowed.length]);
      if (!VOCABULARY.stopTokens.includes(said.at(-1))) constraint.take(said.at(-1));
    }
    const text = tokenizer.decode(said.slice(0, -1));
    expect([text, ajv.validate(schema, JSON.parse(text))]).toEqual([text, true]);
  }
});

const many = (count) =>
  object(Object.fromEntries(Array.from({ length: count }, (_, i) => [`p${i}`, STRING])));

test.each([
  [{ type: "banana" }, /Unsupported type "banana"/],
  [{ ...STRING, pattern: "(?<=a)b" }, /Lookbehind/],
  [{ ...STRING, pattern: "(" }, /not a regular expression/],
  [{ pattern: "^[à-ü]$" }, /beyond ASCII/],
  [{ $ref: "other.json" }, /not to a part of the schema/],
  [{ $ref: "#" }, /No text can complete/],
  [{ type: "integer", minimum: 1.2, maximum: 1.8 }, /No number is within/],
  [{ type: "array", uniqueItems: true }, /"uniqueItems" cannot be enforced/],
  [{ type: "object", required: [{}] }, /not a name/],
  [{ type: "integer", minimum: "7" }, /"minimum" is "7", where a number/],
  [{ ...STRING, maxLength: [3] }, /"maxLength" is \[3\]/],
  [{ allOf: [STRING, { minLength: 1 }] }, /"allOf"/],
  [object({ a: { pattern: "a?b*".repeat(250) }, b: { pattern: "b?a*".repeat(250) } }), /too many/],
  [many(1200), /too many properties/],
  [many(5000), /over the limit of 65536/],
])("bad schema %# is refused, and the next is served", async (schema, message) => {
  const model = scriptedModel(CAT, { delivery: "whole" });
  const refusal = { code: "bad_request", message: expect.stringMatching(message) };
  await expect(eventsOf(model, { effort: "none", schema })).rejects.toMatchObject(refusal);
  expect(joined(await eventsOf(model, { effort: "none", schema: PET })).text).toBe(CAT);
});

test("a reply outlives its grammar's place in the cache, and an abort of the library", async () => {
  using constraint = await grammars.constraint(constrainable(PET), "");
  const others = await Promise.all(Array.from({ length: 40 }, (_, i) => admits({ const: i }, String(i))));
  expect(others).not.toContain(false);
  await expect(admits({ type: "banana" }, "")).rejects.toThrow();
  for (const token of tokenizer.encode(CAT)) constraint.take(token);
  expect(constraint.allows(END)).toBe(true);
});

test("a pattern that gets slower with each byte fails its own reply, and no other", async () => {
  const model = scriptedModel((prompt) => (prompt.includes("pattern") ? `"${"a".repeat(3000)}b"` : CAT));
  const [slow, sound] = await Promise.all(
    [{ pattern: "^(a*)*(a|aa)*b$" }, PET].map((schema) =>
      eventsOf(model, { effort: "none", schema }).then(joined, (error) => error),
    ),
  );
  expect(slow).toMatchObject({ code: "bad_request", message: expect.stringContaining("too slow to match") });
  expect(sound.text).toBe(CAT);
});

test("a mask that is slow as a whole is refused, though no one trial is", async () => {
  using constraint = await grammars.constraint(constrainable({ pattern: "^[a-z]*$" }), '"');
  let microseconds = 0;
  using _clock = spyOn(process, "threadCpuUsage").mockImplementation(() => {
    microseconds += 100;
    return { user: microseconds, system: 0 };
  });
  const draw = (masks) => {
    for (let i = 0; i < masks; i++) constraint.allowed();
    constraint.take(0x61);
  };
  // A real vocabulary's mask has the trials of several of these.
  for (let i = 0; i < 4; i++) draw(1);
  expect(() => draw(4)).toThrow("too slow to match");
});

test("a token of many bytes is tried whole, and leaves no trace", async () => {
  const word = "abcdefghijklmnopqrs";
  const spellings = [...vocabulary.spellings.slice(0, 256), word, `${word.slice(0, -1)}x`, `${word}x`];
  const long = Object.assign(new Vocabulary(textFolder(), VOCABULARY), { spellings, known: new Map() });
  using constraint = await new Grammars(long).constraint(constrainable({ const: word }), '"');
  expect([256, 257, 258, 256].map((token) => constraint.allows(token))).toEqual([true, false, false, true]);
  constraint.take(256);
  expect([0x22, 0x61].map((token) => constraint.allows(token))).toEqual([true, false]);
});

test("a long text to continue lets the thread do other work", async () => {
  const schema = constrainable(STRING);
  await admits(STRING, '""');
  const other = mock();
  setImmediate(other);
  let now = 0;
  using _clock = spyOn(performance, "now").mockImplementation(() => now++);
  using _constraint = await grammars.constraint(schema, `"${"a".repeat(100)}`);
  expect(other).toHaveBeenCalled();
});
