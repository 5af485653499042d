import {
  encodeSampleRecords,
  GREEDY,
  MAX_LOGPROBS,
  maskWords,
  SAMPLED,
  type SampleRecord,
} from "../sampling.ts";
import { type Case, concat, F32_ERROR, integerColumn, NO_ERROR, type Rig } from "./case.ts";

const PLAIN = { ...GREEDY, temperature: 1 };

/** Hot where a filter is under test, so that a wrong edge changes the draws. */
const SETTINGS: readonly Partial<SampleRecord>[] = [
  {},
  { temperature: 0 },
  { temperature: 0.3 },
  { temperature: 50, topK: 3 },
  { temperature: 50, topK: 100000000 },
  { temperature: 1, topP: 0 },
  { temperature: 2, topP: 0.2 },
  { temperature: 9, topK: 70, topP: 0.1 },
  { temperature: 4, minP: 0.7 },
  { temperature: 0, slot: 1, repetition: 1.4 },
  { temperature: 0, slot: 0, firstDraft: 1, drafts: 3, presence: 0.6, frequency: 0.45 },
  { temperature: 0, slot: 1, drafts: 1, since: 3, presence: 30 },
  {
    temperature: 0.8,
    topK: 20,
    topP: 0.9,
    minP: 0.05,
    slot: 1,
    drafts: 4,
    presence: -1,
    frequency: 0.5,
    repetition: 1.1,
  },
];

/** `draws` records for each setting. */
export function recordsOf({ random }: Rig, draws: number): SampleRecord[] {
  return SETTINGS.flatMap((setting) =>
    Array.from({ length: draws }, () => ({
      ...PLAIN,
      ...setting,
      key0: random.uint32(),
      key1: random.uint32(),
    })),
  );
}

/** `draws` rows for each setting. The likeliest tokens have been seen, and many scores tie. */
function sampler(rig: Rig, width: number, draws: number) {
  const { random } = rig;
  const logits = random.normals(width, -1, 3).map((logit, i) => (i % 2 ? logit : Math.round(4 * logit) / 4));
  const likeliest = [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
  const counts = new Int32Array(2 * width);
  for (const token of likeliest.slice(0, 12))
    for (const slot of [0, 1]) counts[slot * width + token] = random.below(6);
  const biases = new Float32Array(2 * width);
  for (const token of likeliest.slice(0, 40)) biases[width + token] = random.below(12) / 2 - 4;
  const inputs = {
    counts: rig.buffer(counts),
    biases: rig.buffer(biases),
    tokens: rig.integers([3, 0, 1, 0].map((rank) => likeliest[rank])),
  };
  const records = recordsOf(rig, draws);
  const run = (some: readonly SampleRecord[], from = logits, allows?: Allows): Float32Array =>
    rig.evaluate({ rows: some.length }, (g, input) =>
      g.sample(input(concat(some.map(() => from))), {
        ...inputs,
        records: rig.integers([...encodeSampleRecords(some)]),
        masks: allows && input(masksOf(some.length, width, allows)),
      }),
    );
  const draw = (...given: Parameters<typeof run>): Float32Array[] => pairsAt(run(...given), SAMPLED.token);
  return { logits, records, run, draw };
}

type Allows = (token: number, row: number) => boolean;

function masksOf(rows: number, width: number, allows: Allows): Float32Array {
  const words = maskWords(width);
  const masks = new Int32Array(rows * words);
  for (let row = 0; row < rows; row++)
    for (let token = 0; token < width; token++)
      if (allows(token, row)) masks[row * words + (token >> 5)] |= 1 << token;
  return new Float32Array(masks.buffer);
}

function floatsAt(out: Float32Array, column: number): Float32Array {
  return out.filter((_, i) => i % SAMPLED.width === column);
}

/** The tokens and the logits of one pair in each row of a result. */
function pairsAt(out: Float32Array, column: number): Float32Array[] {
  return [integerColumn(out, SAMPLED.width, column), floatsAt(out, column + 1)];
}

function agreement(width: number, draws: number, large: boolean): Case {
  return {
    name: `sample from ${width} logits, ${draws} draws for each setting`,
    large,
    tolerance: NO_ERROR,
    run: (rig) => {
      const { records, draw } = sampler(rig, width, draws);
      return draw(records);
    },
  };
}

/** Rows take turns to have two tokens in three, fewer than top-k keeps, and only the last. */
function constrained(width: number, large: boolean): Case {
  const strides = [1.5, width / 5, width];
  const allows: Allows = (token, row) => (width - 1 - token) % strides[row % strides.length] < 1;
  return {
    name: `sample from ${width} logits with a bias and a mask`,
    large,
    tolerance: NO_ERROR,
    run: (rig) => {
      const { logits, records, draw } = sampler(rig, width, 1);
      const biased = records.map((record) => ({ ...record, biasRow: 1 }));
      return large ? draw(biased, logits, allows) : [...draw(biased), ...draw(biased, logits, allows)];
    },
  };
}

/** The row between the two that ask has no log-probabilities, and all have settings that must not change them. */
function logprobs(width: number, large: boolean): Case[] {
  const counts = [MAX_LOGPROBS, 0, 1];
  const rowsOf = (rig: Rig): Float32Array[][] => {
    const { logits, records, run } = sampler(rig, width, 1);
    const some = counts.map((likeliest) => ({ ...records[records.length - 1], biasRow: 1, likeliest }));
    const tied = logits.map((logit, i) =>
      i % 7 ? Math.min(Math.round(logit), 3) : Number.NEGATIVE_INFINITY,
    );
    return [run(some), run(some, tied, (token) => token % 2 === 0)].map((out) =>
      counts.map((_, row) => out.slice(row * SAMPLED.width, (row + 1) * SAMPLED.width)),
    );
  };
  const likeliest = (out: Float32Array, row: number): Float32Array[] =>
    Array.from({ length: counts[row] }, (_, rank) => pairsAt(out, SAMPLED.likeliest + 2 * rank)).flat();
  return [
    {
      name: `sample: the ${MAX_LOGPROBS} likeliest of ${width} logits, with ties`,
      large,
      tolerance: NO_ERROR,
      run: (rig) => rowsOf(rig).flatMap((rows) => rows.flatMap(likeliest)),
    },
    {
      name: `sample: the log-sum-exp of ${width} logits`,
      large,
      tolerance: F32_ERROR,
      run: (rig) =>
        rowsOf(rig).flatMap(([first, , last]) => [first, last].map((out) => floatsAt(out, SAMPLED.logSum))),
    },
  ];
}

export const SAMPLE_CASES: readonly Case[] = [
  agreement(301, 1, false),
  agreement(1003, 20, true),
  agreement(248320, 1, true),
  constrained(301, false),
  constrained(20011, true),
  ...logprobs(301, false),
  ...logprobs(20483, true),
  {
    name: "sample: minus infinity is never drawn, and a NaN always is unless it is masked",
    tolerance: NO_ERROR,
    run: (rig) => {
      const { logits, records, run, draw } = sampler(rig, 200, 1);
      const masked = logits.map((logit, i) => (i % 50 === 7 ? logit : Number.NEGATIVE_INFINITY));
      const [some, broken] = [records.slice(0, 8), logits.with(150, Number.NaN)];
      return [
        draw(some, masked)[0],
        draw(some, broken)[0],
        draw(some.slice(0, 2), broken, (token, row) => row === 0 && token !== 150)[0],
        pairsAt(run([{ ...GREEDY, likeliest: 2 }], broken), SAMPLED.likeliest)[0],
      ];
    },
  },
];
