import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { bandOf } from "../../src/track/ranked/calibration.ts";
import { readTrack } from "../../src/track/track.ts";

export const ROOT = resolve(import.meta.dir, "../..");
export const TRACK = readTrack(ROOT);

/** The mock model counts upwards from the last token that it read. */
function countFrom(token, length) {
  return Array.from({ length }, (_, i) => token + 1 + i);
}

/** A golden of the mock model, with every optional part. */
export function fullGolden() {
  const prompt = () => countFrom(488, 512);
  return {
    version: 1,
    model_type: TRACK.golden_model_type,
    model_provenance: {
      repository: TRACK.target.upstream_model_id,
      revision: TRACK.target.upstream_revision,
    },
    cases: [{ name: "case", prompt_tokens: prompt(), expected_tokens: countFrom(1000, 129) }],
    correctness_gates: {
      anchors: [{ name: "anchor", context_tokens: [7], expected_token: 8 }],
      free_run: [{ name: "run", prompt_tokens: prompt(), expected_tokens: countFrom(1000, 10) }],
      behavior: [{ name: "act", prompt_tokens: [1], max_new_tokens: 2, accepted_token_sequences: [[2, 3]] }],
    },
    benchmark: {
      prefill_prompt_tokens: countFrom(1488, 512),
      expected_prefill_token: 2001,
      decode_seed_tokens: countFrom(2488, 512),
      expected_decode_seed_token: 3001,
      expected_decode_tokens: countFrom(3001, 128),
    },
  };
}

/**
 * A correct worker in memory, written apart from the real one. `tamper(reply, request)` may change a reply
 * or return the lines to send in its place. The hello's request is `{ kind: "hello" }`.
 */
export function mockWorker(tamper = () => {}) {
  const requests = [];
  const output = [];
  let work = 0;
  let anchor = 0;
  const trace = (last) => ({
    token: last + 1,
    top_logits: countFrom(last, 8).map((token, rank) => ({ token, logit: 10 - rank })),
  });
  const answers = {
    hello: () => ({
      protocol_version: 1,
      backend: "mock",
      capabilities: ["free_run_decode"],
      spec_modes: ["serial", "mtp", "dflash"],
    }),
    prefill: ({ prompt_tokens }) => ({ token: prompt_tokens.at(-1) + 1 }),
    correctness_begin: ({ prompt_tokens }) => trace(prompt_tokens.at(-1)),
    correctness_step: ({ token }) => trace(token),
    correctness: ({ prompt_tokens, steps }) => ({ tokens: countFrom(prompt_tokens.at(-1), steps) }),
    free_decode_begin: ({ seed_tokens, spec }) => {
      anchor = seed_tokens.at(-1) + 1;
      return { seed_token: anchor, effective_spec: structuredClone(spec) };
    },
    free_decode_run: ({ count }) => ({
      tokens: countFrom(anchor, count),
      acceptance_lengths: Array(count / 4).fill(4),
      committed_total: count,
      drafted_total: count,
      accepted_total: (3 * count) / 4,
    }),
    phase_diagnostics: () => ({ completed_work: work, cache_memory: 0, peak_ram_gb: 1.234 }),
  };
  const answer = (request) => {
    const reply = { id: request.id, nonce: "mock", ok: true, ...answers[request.kind](request) };
    if (/_(begin|step)$/.test(request.kind)) work++;
    if (request.kind === "free_decode_run") work += request.count / 4;
    if (request.kind === "phase_diagnostics") work = 0;
    const lines = tamper(reply, request);
    output.push(...(Array.isArray(lines) ? lines : [JSON.stringify(reply)]));
  };
  answer({ id: 0, kind: "hello" });
  return {
    requests,
    send(line) {
      requests.push(JSON.parse(line));
      answer(requests.at(-1));
    },
    receive: async () => output.shift(),
  };
}

/** Changes the replies to one kind of request, by a function or by fields to set. */
export function on(kind, change) {
  return (reply, request) => {
    if (request.kind !== kind) return undefined;
    return typeof change === "function" ? change(reply, request) : Object.assign(reply, change);
  };
}

/** The band of a box that always takes `seconds` for a token. */
export function steadyBand(prompt, seconds) {
  return bandOf(TRACK, prompt, Array(2).fill({ prefill: seconds, decode: seconds }));
}

export function calibrationOf(reference_commit, prompts) {
  const header = { version: 3, track_id: TRACK.track_id, box: "box", benchd_source_commit: "c".repeat(40) };
  return { ...header, reference_commit, captured_at: "2099-01-01T00:00:00Z", prompts };
}

export function writeScript(path, body) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, `#!/bin/sh\n${body}\n`, { mode: 0o755 });
}
