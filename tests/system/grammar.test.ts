// Constrained answers against what we did not write: pydantic, the official llguidance, and a trained model.

import { expect, test } from "bun:test";
import { join, resolve } from "node:path";
import Ajv from "ajv/dist/2020";
import { z } from "zod";
import { answerGrammar, callGrammar } from "../../src/chat/grammar/grammars.ts";
import { SET_PROBE } from "../../src/chat/grammar/lark.ts";
import { Matchers } from "../../src/chat/grammar/matchers.ts";
import { openTokenizer } from "../../src/chat/prompt/tokenizer.ts";
import { Vocabulary } from "../../src/chat/vocabulary.ts";
import { loadModel } from "../../tools/bin/library.ts";
import { buildLibraries } from "../../tools/native/build.ts";
import { grammarOf } from "../support/chat/grammars.ts";
import { systemSuite } from "../support/system.ts";
import { onTrainedModel } from "../support/trained.ts";

const ANSWERS = Number(process.env.MLXFAST_TEST_ANSWERS ?? 12);

function python(script, args = [], input = "") {
  const { MLXFAST_PYTHON: program } = process.env;
  if (!program) throw new Error("Set MLXFAST_PYTHON to a Python that has tools/reference/requirements.txt.");
  const path = resolve(import.meta.dir, "../../tools/reference", script);
  return Bun.$`${program} ${path} ${args} < ${Buffer.from(JSON.stringify(input))}`.json();
}

const word = z.string().min(1).max(20);
const TASKS = [
  ["Describe a person.", { name: word, age: z.int().min(0).max(120), email: z.email().optional() }],
  [
    "Rate the review 'Lovely, but slow'.",
    { mood: z.enum(["good", "bad", "mixed"]), score: z.number().min(0).max(1) },
  ],
  [
    "Plan a meeting.",
    { day: z.iso.date(), starts: z.iso.datetime(), room: z.string().regex(/^[A-C]\d{2}$/) },
  ],
  ["List three fruits.", { fruits: z.array(word).min(1).max(3) }],
  [
    "Give prices of bread and milk.",
    { prices: z.record(z.enum(["bread", "milk"]), z.number().multipleOf(0.25)) },
  ],
  [
    "Where is Paris?",
    { place: z.tuple([z.number().min(-90).max(90), z.number().min(-180).max(180)]), sure: z.boolean() },
  ],
  [
    "Draw a shape.",
    {
      shape: z.discriminatedUnion("kind", [
        z.object({ kind: z.literal("circle"), r: z.int().positive() }),
        z.object({ kind: z.literal("dot") }),
      ]),
    },
  ],
  ["Name a web site.", { url: z.url(), id: z.uuid().nullable() }],
  ["Say yes in Greek.", { word: z.string().regex(/^[α-ω]{2,8}$/), note: z.string().nullish() }],
  ["Tag a photo of a cat.", { tags: z.array(word).min(2).max(4).meta({ uniqueItems: true }) }],
  [
    "Roll three different dice.",
    { dice: z.array(z.int().min(1).max(6)).length(3).meta({ uniqueItems: true }) },
  ],
].map(([content, shape]) => ({
  content,
  type: z.strictObject(shape),
  schema: z.toJSONSchema(z.strictObject(shape)),
}));

systemSuite("constrained answers", () => {
  test("what pydantic writes for ordinary types is served", async () => {
    const cases = await python("pydantic_schemas.py");
    expect(cases.length).toBeGreaterThan(30);
    for (const { schema, right, wrong } of cases) {
      using grammar = grammarOf({ schema });
      const found = [
        grammar.admits(right),
        grammar.validates(right),
        grammar.admits(wrong),
        grammar.validates(wrong),
      ];
      expect([right, ...found]).toEqual([right, true, true, false, false]);
    }
  });

  onTrainedModel("with a trained model's", (folder) => {
    test("vocabulary, masks are those of the official llguidance", async () => {
      const tokenizer = join(folder, "tokenizer.json");
      const { model, added_tokens: added } = await Bun.file(tokenizer).json();
      const end = added.find(({ content }) => content === "<|im_end|>").id;
      const vocabulary = new Vocabulary(openTokenizer(folder), {
        vocab: Object.keys(model.vocab).length,
        stopTokens: [end],
      });
      const tools = TASKS.map(({ schema }, i) => ({ name: `f${i}`, schema: JSON.stringify(schema) }));
      const grammars = [
        ...tools.map(({ schema }) => answerGrammar({ form: "json", schema })),
        ...["xml", "xml", "json"].map((form) => callGrammar({ form, tools: tools.slice(0, -2) })),
        answerGrammar({ form: "text", schema: JSON.stringify({ pattern: "^(?!a)\\p{L}+, \\d{3}$" }) }),
      ];
      // The official one has no such token.
      const official = grammars.filter((lark) => !lark.includes(SET_PROBE));
      const walks = await python("llguidance_masks.py", [tokenizer, end], official);
      expect(walks.flat().length).toBeGreaterThan(300);

      using matchers = new Matchers(vocabulary);
      for (const [i, lark] of official.entries()) {
        using matcher = matchers.open({ lark, compileMs: 0 }, false);
        matcher.start("");
        for (const [step, [encoded, token]] of walks[i].entries()) {
          while (!matcher.allowed()) await Bun.sleep(1);
          const [ours, theirs] = [Buffer.from(matcher.allowed().buffer), Buffer.from(encoded, "base64")];
          // There an added token never stands for its text.
          for (const { id, content } of added)
            if (!content.startsWith("<|")) ours[id >> 3] &= ~(1 << (id & 7));
          const differs = (id) => ((ours[id >> 3] ^ theirs[id >> 3]) >> (id & 7)) & 1;
          const before = walks[i]
            .slice(0, step)
            .map(([, id]) => vocabulary.spellings[id])
            .join("");
          expect([before, vocabulary.spellings.filter((_, id) => differs(id))]).toEqual([before, []]);
          matcher.take(token);
        }
      }
    }, 60_000);

    test(
      "weights, sampled answers and strict calls are valid, or end with length",
      async () => {
        await buildLibraries({ only: ["cpu"] });
        await using model = await loadModel({
          model: folder,
          backend: "cpu",
          threads: 1,
          context: 2048,
          log() {},
        });
        const ajv = new Ajv({ strict: false, validateFormats: false });
        const finishes = [];
        for (let seed = 0; seed < ANSWERS; seed++) {
          const { content, type, schema } = TASKS[seed % TASKS.length];
          const asCall = seed % 3 === 2;
          const tools = [{ name: "answer", parameters: schema, strict: true }];
          const answer = await model.generate({
            messages: [{ role: "user", content }],
            ...(asCall ? { tools, toolChoice: { name: "answer" } } : { schema }),
            sampling: { temperature: 1, seed },
            maxTokens: 100,
          });
          finishes.push(answer.finish);
          if (answer.finish === "length") continue;
          const value = asCall ? answer.toolCalls[0].arguments : JSON.parse(answer.content);
          expect([value, type.safeParse(value).success, ajv.validate(schema, value)]).toEqual([
            value,
            true,
            true,
          ]);
        }
        console.log(
          Object.entries(Object.groupBy(finishes, String))
            .map(([why, { length }]) => `${why}: ${length}`)
            .join(", "),
        );
        expect(finishes.filter((finish) => finish !== "length").length).toBeGreaterThan(ANSWERS / 2);
      },
      ANSWERS * 20_000,
    );
  });
});
