import { type ArgsDef, defineCommand, parseArgs } from "citty";
import { version } from "../../package.json";
import { DEFAULT_KV_BYTES } from "../engine/engine.ts";
import { EngineError } from "../errors.ts";
import { SPECULATIVE_PROTOCOL } from "../protocol/wire.ts";
import { type DeviceArgs, deviceArgs, deviceOptions } from "./device-options.ts";
import { parseCount, strictOptions } from "./options.ts";

export const WORKER_PRECISION = "exact";

const RUNNER_ID = "layr/qwen35";
const SERVE = "runtime-worker";
const UNBUILT_VERBS = ["resident", "manifest", "diag-parity"];

const REFUSED_OPTIONS: Readonly<Record<string, string>> = {
  "--drafter": "Drafters are not built yet. Leave it out to decode serially.",
  "--trusted": "This worker does not serve cohort_reference_replay. Leave it out.",
  "--socket": `It belongs to the resident, which is not built yet. ${SERVE} uses stdin and stdout.`,
  "--pidfile": "It belongs to the resident, which is not built yet. Leave it out.",
};

const REFUSED_VARIABLES: Readonly<Record<string, string>> = {
  BENCH_WORKER_DRAFTER: "drafters are not built yet. Unset it to decode serially.",
  BENCH_WORKER_RESIDENT_SOCKET:
    "the resident is not built yet. Unset it to load the weights in this process.",
};

const args = {
  weights: { type: "string", valueHint: "DIR", required: true, description: "The model's folder" },
  "speculative-protocol": {
    type: "string",
    valueHint: SPECULATIVE_PROTOCOL,
    description: "Serve spec and the free-run requests",
  },
  "kv-bytes": { type: "string", valueHint: "N", description: "The most KV cache to hold (default: 8 GiB)" },
  ...deviceArgs,
  runner: { type: "string", valueHint: "ID", description: `The only runner is ${RUNNER_ID}` },
  resource: {
    type: "string",
    valueHint: "NAME=PATH",
    repeatable: true,
    description: "An extra input. This model uses none",
  },
  verbose: { type: "boolean", description: "Print a load summary on stderr (also BENCH_WORKER_VERBOSE=1)" },
} as const;

export const workerCommand = defineCommand<ArgsDef>({
  meta: {
    name: `bench-worker [${SERVE}]`,
    version,
    description: "Serve Engine Protocol v1 on stdin and stdout",
  },
  args,
});

export interface WorkerOptions {
  readonly weights: string;
  readonly speculative: boolean;
  readonly kvBytes: number;
  readonly device: DeviceArgs;
  /** The names given with --resource. */
  readonly resources: readonly string[];
  readonly verbose: boolean;
}

function refuse(message: string): never {
  throw new EngineError("bad_argument", message);
}

/** Checks the whole command line and the environment, and reads no file. */
export function parseWorkerOptions(rawArgs: readonly string[]): WorkerOptions {
  const hasVerb = rawArgs.length > 0 && !rawArgs[0].startsWith("-");
  const [verb, ...words] = hasVerb ? rawArgs : [SERVE, ...rawArgs];
  if (UNBUILT_VERBS.includes(verb)) refuse(`${verb} is not built yet. The only command is ${SERVE}.`);
  if (verb !== SERVE) refuse(`"${verb}" is not a command. The only one is ${SERVE}.`);
  for (const word of words.filter((word) => word.startsWith("--"))) {
    const [name, ...value] = word.split("=");
    if (name in REFUSED_OPTIONS) refuse(`${name} is refused. ${REFUSED_OPTIONS[name]}`);
    if (value.length > 0) refuse(`A value is a separate argument here: ${name} ${value.join("=")}.`);
  }
  for (const [name, reason] of Object.entries(REFUSED_VARIABLES)) {
    if (process.env[name]?.trim()) refuse(`${name} is set, but ${reason}`);
  }

  const options = strictOptions(words, args);
  const parsed = parseArgs<typeof args>(options, args);
  const { "speculative-protocol": protocol, "kv-bytes": kvBytes, runner = RUNNER_ID } = parsed;
  if (protocol !== undefined && protocol !== SPECULATIVE_PROTOCOL) {
    refuse(`--speculative-protocol is "${protocol}". The only version is ${SPECULATIVE_PROTOCOL}.`);
  }
  if (runner !== RUNNER_ID) refuse(`--runner is "${runner}". The only runner is ${RUNNER_ID}.`);
  deviceOptions(parsed, WORKER_PRECISION);
  return {
    weights: parsed.weights,
    speculative: protocol !== undefined,
    kvBytes: kvBytes === undefined ? DEFAULT_KV_BYTES : parseCount("--kv-bytes", kvBytes),
    device: parsed,
    resources: options.flatMap((option) => /^--resource=(.*)/s.exec(option)?.[1] ?? []).map(resourceName),
    verbose: parsed.verbose === true || process.env.BENCH_WORKER_VERBOSE === "1",
  };
}

function resourceName(value: string): string {
  return /^([^=]+)=./s.exec(value)?.[1] ?? refuse(`--resource is "${value}". Write it as NAME=PATH.`);
}
