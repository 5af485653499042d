// Finds, or makes, the weights and the golden of a local run.

import { existsSync, readdirSync, writeFileSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import { isDirectory } from "../checkpoint/files.ts";
import { sortedJson } from "../checkpoint/json-file.ts";
import { BYSTANDERS } from "../checkpoint/output-folder.ts";
import { openPack } from "../checkpoint/pack.ts";
import { defaultReference, defaultWeights, type Environment } from "../checkpoint/reference.ts";
import { transformJob } from "../checkpoint/transform.ts";
import { EngineError } from "../errors.ts";
import type { SyntheticSize } from "../synthetic/sizes.ts";
import { type Golden, type GoldenRules, goldenRules, type Pin, readGolden } from "./golden.ts";
import { hashWeights, type WeightsDigest } from "./hashes.ts";
import {
  type JobRunner,
  recordGolden,
  syntheticFolder,
  syntheticProvenance,
  syntheticWeights,
} from "./synthetic.ts";
import { type LocalMode, publicCapturePath, type Track } from "./track.ts";
import type { Transport } from "./worker-process.ts";

const CAPTURES_URL =
  "https://raw.githubusercontent.com/Layr-Labs/mlxfast-bonsai2-27b-engine/5f50d4177492a6c9d85ae30cdbdac04d001314f0";

export interface InputRequest {
  readonly track: Track;
  readonly mode: LocalMode;
  readonly synthetic?: SyntheticSize;
  readonly env: Environment;
  readonly run: JobRunner;
  say(line: string): void;
  start(weights: string): Transport;
}

export interface Inputs {
  readonly weights: string;
  readonly digest: WeightsDigest;
  /** Whether `mlxfast synth` wrote the weights, however they were chosen. */
  readonly synthetic: boolean;
  readonly rules: GoldenRules;
  readonly golden: Golden;
  readonly goldenPath: string;
  readonly goldenSha256: string;
  /** Whether the worker under test recorded the golden, in this run. */
  readonly selfRecorded: boolean;
}

function goldenPin(env: Environment): Pin | undefined {
  const { MLXFAST_CORRECTNESS_GOLDEN_SHA256: sha256 = "", MLXFAST_CORRECTNESS_GOLDEN_BYTES: bytes = "" } =
    env;
  if (!sha256 && !bytes) return undefined;
  if (/^[0-9a-f]{64}$/i.test(sha256) && /^\d+$/.test(bytes)) {
    return { sha256: sha256.toLowerCase(), bytes: Number(bytes) };
  }
  throw new EngineError(
    "bad_argument",
    `MLXFAST_CORRECTNESS_GOLDEN_SHA256 is "${sha256}" and MLXFAST_CORRECTNESS_GOLDEN_BYTES is "${bytes}". ` +
      "A pin needs both: 64 hex digits, and the file's size.",
  );
}

/** Names everything that is missing at once, before any long work starts. */
async function realWeights({ track, env, run }: InputRequest, goldenPath: string): Promise<string> {
  const [weights, reference] = [defaultWeights(env), defaultReference(env)];
  const present = isDirectory(weights) && readdirSync(weights).some((name) => !BYSTANDERS.includes(name));
  const { upstream_model_id: model, upstream_revision: revision } = track.target;
  const missing: string[] = [];
  if (!present && !isDirectory(reference)) {
    const destination = env.MLXFAST_REFERENCE_DIR || join("reference_weights", basename(model));
    missing.push(
      `${resolve(weights)} holds no model, and there is none to transform in ${reference}.`,
      "Download it with Hugging Face's client (pip install huggingface_hub):",
      `  hf download ${model} --revision ${revision} --local-dir "${destination}"`,
      "or set MLXFAST_REFERENCE_DIR to a copy.",
    );
  }
  if (!env.MLXFAST_CORRECTNESS_GOLDEN_PATH && !existsSync(goldenPath)) {
    missing.push(
      `There is no golden at ${goldenPath}. Download it with`,
      `  curl -fL --create-dirs -o ${goldenPath} ${CAPTURES_URL}/${goldenPath}`,
      "or set MLXFAST_CORRECTNESS_GOLDEN_PATH to a copy.",
    );
  }
  if (missing.length > 0) {
    const way = "To run on seeded random weights instead, with no download: ./benchmark.sh --synthetic";
    throw new EngineError("bad_argument", [...missing, way].join("\n"));
  }
  if (!present) await run("transform", transformJob({ reference, output: weights }));
  return weights;
}

export async function gatherInputs(request: InputRequest): Promise<Inputs> {
  const { track, mode, synthetic: size, env, run } = request;
  const pin = goldenPin(env);
  const given = env.MLXFAST_CORRECTNESS_GOLDEN_PATH;
  if (given && !existsSync(given)) {
    throw new EngineError(
      "bad_golden",
      `MLXFAST_CORRECTNESS_GOLDEN_PATH names ${given}, which does not exist in ${process.cwd()}. Correct it or unset it.`,
    );
  }
  const goldenPath =
    given || (size ? join(syntheticFolder(size), `${mode}.golden.json`) : publicCapturePath(track, mode));
  const weights = size ? await syntheticWeights(size, run) : await realWeights(request, goldenPath);

  using pack = openPack(weights);
  const digest = await run("hash", hashWeights(weights));
  const real = goldenRules(track, mode);
  const own = syntheticProvenance(digest);
  const rules: GoldenRules = {
    ...real,
    vocab: Math.min(real.vocab, pack.geometry.vocab),
    provenances: [...(pack.synthetic ? [own] : []), ...(size ? [] : real.provenances)],
  };

  const selfRecorded = size !== undefined && !given;
  if (selfRecorded) {
    request.say(`Recording ${rules.caseTokens} tokens with this engine, as ${goldenPath}`);
    await using worker = request.start(weights);
    writeFileSync(goldenPath, sortedJson(await recordGolden(worker, rules, own)));
  }
  const { golden, sha256: goldenSha256 } = readGolden(goldenPath, rules, pin);
  return {
    weights,
    digest,
    synthetic: pack.synthetic,
    rules,
    golden,
    goldenPath,
    goldenSha256,
    selfRecorded,
  };
}
