import { lstatSync, mkdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { sortedJson } from "../checkpoint/json-file.ts";
import { asWriteFailure } from "../checkpoint/output-folder.ts";
import { EngineError } from "../errors.ts";
import { hashHarness, sha256 } from "./hashes.ts";
import type { Inputs } from "./inputs.ts";
import type { Verdict } from "./judge.ts";
import type { LocalMode, Track } from "./track.ts";
import type { Measured } from "./window.ts";

export interface LocalRun {
  readonly track: Track;
  readonly mode: LocalMode;
  readonly inputs: Inputs;
  readonly verdict: Verdict;
  /** The precision that the worker was asked for. The wire does not carry it. */
  readonly precision: string;
  readonly wallSeconds: number;
}

export type Score = ReturnType<typeof scoreOf>;

/** Figures that rank nothing keep two significant digits. */
function coarse(value: number): number {
  return Number(value.toPrecision(2));
}

function currentCommit(): string {
  if (!Bun.which("git")) return "unknown";
  const { success, stdout } = Bun.spawnSync(["git", "rev-parse", "HEAD"], { stderr: "ignore" });
  return success ? stdout.toString().trim() : "unknown";
}

function timingMetrics(measured: Measured | undefined) {
  const { prefillSeconds = 0, seedSeconds = 0, decodeSeconds = 0, run } = measured ?? {};
  const perToken = (seconds: number, tokens?: number): number | null => (tokens ? seconds / tokens : null);
  const drafted = run?.drafted_total ?? 0;
  return {
    prefill_seconds_per_token: perToken(prefillSeconds, measured?.promptTokens),
    decode_seconds_per_token: perToken(decodeSeconds, run?.tokens.length),
    decode_with_seed_seconds_per_token: perToken(seedSeconds + decodeSeconds, run?.tokens.length),
    decode_tokens: run?.tokens.length ?? 0,
    timed_benchmark_seconds: coarse(prefillSeconds + seedSeconds + decodeSeconds),
    effective_spec_mode: "serial",
    effective_spec_depth: 0,
    spec_rounds: run?.acceptance_lengths.length ?? 0,
    spec_drafted_total: drafted,
    spec_accepted_total: run?.accepted_total ?? 0,
    spec_acceptance_rate: run && drafted > 0 ? coarse(run.accepted_total / drafted) : null,
    acceptance_lengths: run?.acceptance_lengths ?? [],
  };
}

function correctnessMetrics({ correctness, timing, error, gates, mismatch }: Verdict) {
  const checkedSteps = gates.reduce((sum, gate) => sum + gate.checkedSteps, 0);
  return {
    passed_correctness: correctness === "passed" && mismatch === undefined,
    checked_steps: checkedSteps,
    unaccepted_steps: gates.reduce((sum, gate) => sum + gate.mismatches.length, 0),
    case_count: gates.length,
    error,
    first_failing_case: mismatch?.name ?? null,
    first_failing_step: mismatch?.step ?? null,
    expected_token: mismatch?.expected ?? null,
    actual_token: mismatch?.actual ?? null,
    local_phases: { correctness, timing, correctness_checked_steps: checkedSteps },
  };
}

/** A local run has no control leg, so it has no speed-ups and no score. */
export function scoreOf({ track, mode, inputs, verdict, precision, wallSeconds }: LocalRun) {
  return {
    score: null,
    passed: verdict.correctness === "passed" && verdict.timing === "passed",
    metrics: {
      ...timingMetrics(verdict.measured),
      ...correctnessMetrics(verdict),
      benchmark_wall_seconds: coarse(wallSeconds),
      peak_ram_gb: coarse(verdict.peakRamGb),
      baseline_source: "none (local mode: unscored)",
      baseline_prefill_seconds_per_token: null,
      baseline_decode_seconds_per_token: null,
      prefill_speedup: null,
      decode_speedup: null,
      prefill_speedup_floor: track.prefill_speedup_floor,
      decode_speedup_floor: track.decode_speedup_floor,
      passed_prefill_speedup_floor: null,
      passed_decode_speedup_floor: null,

      official: false,
      runtime: `mlxfast-${mode}`,
      synthetic: inputs.synthetic,
      golden_source: inputs.selfRecorded
        ? "recorded by this engine, so a pass shows repeatability only"
        : `read from ${inputs.goldenPath}`,
      golden_hash: inputs.goldenSha256,
      contract_sha256: track.sha256,
      harness_hash: hashHarness("."),
      weights_hash: inputs.digest.sha256,
      weights_byte_count: inputs.digest.bytes,
      weights_file_count: inputs.digest.files,
      commit: currentCommit(),
      timestamp: new Date().toISOString(),
      engine_backend: verdict.hello?.backend ?? null,
      engine_device: verdict.hello?.device ?? null,
      engine_precision: precision,
    },
  };
}

/** The score, its checksum and the integrity record, which lie side by side. */
export class ScoreFiles {
  readonly path: string;
  private readonly checksumPath: string;
  private readonly integrityPath: string;

  constructor(mode: LocalMode, path?: string) {
    const infix = mode === "local-iterate" ? ".local-iterate" : "";
    this.path = path || `score${infix}.json`;
    this.checksumPath = `${this.path}.sha256`;
    this.integrityPath = join(dirname(this.path), `benchmark-integrity${infix}.json`);
  }

  get baselinePath(): string {
    return `${this.path.replace(/\.json$/, "")}.baseline.json`;
  }

  /** Removes an earlier result, so that a run which stops early cannot leave a pass behind. */
  clear(): void {
    this.writing(() => {
      mkdirSync(dirname(this.path), { recursive: true });
      if (lstatSync(this.path, { throwIfNoEntry: false })?.isFile() === false) {
        const message = `${this.path} is not a regular file, so the score cannot replace it. Set MLXFAST_SCORE_PATH to one.`;
        throw new EngineError("bad_argument", message);
      }
      for (const path of [this.path, this.checksumPath, this.integrityPath]) rmSync(path, { force: true });
    });
  }

  /** Returns the text of the score file. */
  write(score: Score): string {
    const text = sortedJson(score);
    const { official, synthetic, commit, golden_hash, contract_sha256, harness_hash } = score.metrics;
    const { weights_hash, weights_byte_count, weights_file_count } = score.metrics;
    const integrity = {
      ...{ official, synthetic, commit, golden_hash, contract_sha256, harness_hash },
      ...{ weights_hash, weights_byte_count, weights_file_count },
      score_path: this.path,
      score_sha256: sha256(text),
    };
    this.writing(() => {
      writeFileSync(this.integrityPath, sortedJson(integrity));
      writeFileSync(this.checksumPath, `${integrity.score_sha256}  ${basename(this.path)}\n`);
      writeFileSync(`${this.path}.partial`, text);
      renameSync(`${this.path}.partial`, this.path);
    });
    return text;
  }

  private writing(work: () => void): void {
    try {
      work();
    } catch (error) {
      throw asWriteFailure(this.path, error);
    }
  }
}
