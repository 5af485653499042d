// Drafts that are drawn with the sampler's own noise, against the theory of Gumbel coupling.

import { afterAll, beforeAll, expect, test } from "bun:test";
import { openBackend } from "../../../src/backends/open.ts";
import { Sampler } from "../../../src/engine/sampler.ts";
import { speculativeStep } from "../../../src/engine/speculative/step.ts";
import type { Backend } from "../../../src/graph/backend.ts";
import { concat, integerColumn, Rig } from "../../../src/graph/conformance/case.ts";
import { encodeSampleRecords, SAMPLED } from "../../../src/graph/sampling.ts";
import { DRAFTER_MODES } from "../../../src/weights/drafters/types.ts";
import { onEachBackend } from "../../support/backends.ts";
import { begin, loadTiny, text } from "../../support/engine.ts";
import { HOT } from "../../support/requests.ts";
import { systemSuite } from "../../support/system.ts";

const sum = (values) => values.reduce((a, b) => a + b, 0);

/** Among the `k` best. */
function softmax(logits, temperature, k = logits.length) {
  const falling = logits.toSorted().reverse();
  const weights = Array.from(logits, (x) =>
    x >= falling[k - 1] ? Math.exp((x - falling[0]) / temperature) : 0,
  );
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

/** The chance that one noise picks the same token from both (Daliri et al., 2024). */
function agreement(p, q) {
  const chance = (i) => 1 / p.reduce((total, _, j) => total + Math.max(p[j] / p[i], q[j] / q[i]), 0);
  return sum(p.map((_, i) => (p[i] > 0 && q[i] > 0 ? chance(i) : 0)));
}

/** How far `hits` is from what independent trials with these chances give, in standard deviations. */
const deviation = (hits, chances) =>
  Math.abs(hits - sum(chances)) / Math.sqrt(sum(chances.map((c) => c * (1 - c))));

systemSuite("coupled drafts", () =>
  onEachBackend((options) => {
    if (options.backend === "cpu" && options.precision === "exact") return;
    let backend: Backend;
    beforeAll(() => {
      backend = openBackend(options);
    });
    afterAll(() => backend[Symbol.dispose]());

    test.each(DRAFTER_MODES)(
      "%s draws each draft as the target draws that position of that stream",
      (mode) => {
        const engine = loadTiny(backend, { slots: 2 }, mode);
        const depth = 5;
        // The trace lacks the selector's own scores, so for DFlash the noise has to drown them.
        const [settings, k] =
          mode === "mtp"
            ? [{ ...HOT, temperature: 3, presencePenalty: -6 }, 1024]
            : [{ temperature: 100 }, 16];
        const streams = [1, 2].map((seed) =>
          begin(engine, text(seed, 3 + seed), { drafted: true, sampling: { ...settings, seed } }),
        );
        let trace = [];
        const onDraft = (given) => (trace = given);
        const entries = streams.map(({ sequence, lastToken }) => ({
          sequence,
          tokens: [lastToken],
          draft: depth,
        }));
        for (const [s, rows] of engine.decode(entries, { onDraft }).entries()) {
          const { sequence } = streams[s];
          using rig = new Rig(backend, "drafts");
          const inputs = rows.map(({ input }) => input);
          const segment = { slot: sequence.slot, start: sequence.length - rows.length };
          for (let i = 0; i < depth; i++) {
            const [{ logits }, row] = mode === "mtp" ? [trace[i], s] : [trace[0], s * depth + i];
            const own = logits.subarray(1024 * row, 1024 * (row + 1));
            const least = own.toSorted().at(-k);
            const drawn = rig.evaluate({ rows: 1 }, (g, input) =>
              g.sample(input(own.map((x) => (x >= least ? x : -Infinity))), {
                records: rig.integers([
                  ...encodeSampleRecords([sequence.sampler.record("decode", segment, 0, i)]),
                ]),
                tokens: rig.integers(inputs),
                counts: engine.model.counts,
              }),
            );
            expect(integerColumn(drawn, SAMPLED.width, 0)[0]).toBe(inputs[i + 1]);
          }
        }
      },
    );

    test("the MTP head's drafts are accepted as often as the theory says, and far more often than its argmax", () => {
      const engine = loadTiny(backend, {}, "mtp");
      const sampling = { temperature: 3, topK: 300, seed: 1 };
      const stream = begin(engine, text(1, 4), { drafted: true, sampling });
      const rounds = Array.from({ length: 200 }, () => {
        let q = [];
        const onDraft = ([{ logits }]) => (q = softmax(logits, sampling.temperature, sampling.topK));
        const [{ accepted, predictions }] = speculativeStep(engine, [{ stream, draft: 1 }], {
          logits: true,
          onDraft,
        });
        const p = softmax(predictions[0].logits, sampling.temperature, sampling.topK);
        return { accepted, theory: agreement(p, q), argmax: p[q.indexOf(Math.max(...q))] };
      });
      const [accepted, theory, argmax] = ["accepted", "theory", "argmax"].map((key) =>
        rounds.map((round) => round[key]),
      );
      expect(deviation(sum(accepted), theory)).toBeLessThan(3);
      expect(deviation(sum(accepted), argmax)).toBeGreaterThan(6);
    });

    test.each([0, 0.5, 2])("so are the selector's, when its scores are off the target's by %d", (error) => {
      using rig = new Rig(backend, "coupling");
      const [rows, vocab, k, rank, temperature] = [2000, 40, 16, 128, 0.8];
      const target = rig.random.normals(vocab, 0, 1.5);
      const drafter = target.map((logit) => logit + error * rig.random.normals(1)[0]);
      const sampler = new Sampler(backend, { temperature, topK: k }, vocab, undefined);
      const records = Array.from({ length: rows }, (_, start) =>
        sampler.record("prefill", { slot: 0, start }, 0, 0),
      );
      const zeros = rig.buffer(new Uint16Array(vocab * rank));
      const inputs = {
        records: rig.integers([...encodeSampleRecords(records)]),
        tokens: rig.integers(new Array(2 * rows).fill(0)),
        counts: zeros,
      };
      const each = (logits) => concat(new Array(rows).fill(logits));
      const sampled = rig.evaluate({ rows }, (g, input) => g.sample(input(each(target)), inputs));
      const walked = rig.evaluate({ rows }, (g, input) =>
        g.chain({
          ...{ ...inputs, chains: rows, depth: 1, predecessors: zeros, successors: zeros },
          ...{ candidates: g.topK(input(each(drafter)), k), features: input(new Float32Array(rows * rank)) },
        }),
      );
      const drafts = integerColumn(walked, 1 + k, 0);
      const hits = integerColumn(sampled, SAMPLED.width, 0).filter(
        (token, row) => token === drafts[row],
      ).length;
      const theory = agreement(softmax(target, temperature, k), softmax(drafter, temperature, k));
      if (error === 0) expect(hits).toBe(rows);
      else expect(deviation(hits, new Array(rows).fill(theory))).toBeLessThan(3);
    });
  }),
);
