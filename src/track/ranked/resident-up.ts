// What tools/resident-up.sh checks and records around a resident.

import { randomUUID } from "node:crypto";
import { accessSync, constants, existsSync, lstatSync, mkdirSync, readFileSync, rmSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import type { Environment } from "../../util/environment.ts";
import { messageOf } from "../../util/errors.ts";
import { lockState } from "../../util/file-lock.ts";
import { isDirectory, isWithin, realPath, writing } from "../../util/files.ts";
import { sortedJson } from "../../util/json-file.ts";
import { checkReplaceable, type FileKind, isOurs, removeFile, replaceFile } from "../../util/replace-file.ts";
import { CONFIG_FILE } from "../../weights/config.ts";
import type { DrafterMode } from "../../weights/drafters/types.ts";
import { DECLARATION_FILE, readDeclaration } from "../declaration.ts";
import { gpuLockPath } from "../gpu-lock.ts";
import { outputOf } from "../processes.ts";
import { countSetting } from "../settings.ts";
import { drafterOf, holdsDrafter, locateTrack, readTrack } from "../track.ts";
import { PID_FILE } from "../worker/resident.ts";
import { checkSocketPath, isListening } from "../worker/socket.ts";
import {
  checkResidentFiles,
  HEALTH_TIMEOUT_SECONDS,
  livingResident,
  READY_FILE,
  type Resident,
  startResident,
} from "./resident-process.ts";

const SANDBOX_EXEC = "/usr/bin/sandbox-exec";
const STATE_FILES = {
  pid: "resident.pid",
  group: "resident.pgid",
  identity: "resident-identity.json",
} as const;

/** The reference tree's own script leaves one too, in the folder that both legs share. */
const IDENTITY_FILE: FileKind = {
  name: "a resident's identity",
  ours: /^\{(?=.*"(resident_)?socket": ")(?=.*"hello": \{)/s,
};
const SCRATCH_NAME = /"scratch": "(tmp-[0-9a-f]{8})"/;
/** What a submission's code may not read, since the answers and the control are there. */
const HIDDEN = [
  "MLXFAST_QWEN38_GOLDEN_DIR",
  "MLXFAST_CORRECTNESS_GOLDEN_PATH",
  "MLXFAST_PRIVATE_DIR",
  "MLXFAST_BASELINE_CALIBRATION",
] as const;

/** The message has the name that the track's tools look for. */
export class Refusal extends Error {
  constructor(name: string, reason: string) {
    super(`REFUSED (${name}): ${reason}`);
  }
}

export function refuse(name: string, reason: string): never {
  throw new Refusal(name, reason);
}

/** Gives any failure of `check` a refusal's name. */
export function refusing<T>(name: string, check: () => T): T {
  try {
    return check();
  } catch (error) {
    return refuse(name, messageOf(error));
  }
}

/** Paths are absolute. */
export interface ResidentRequest {
  readonly root: string;
  readonly engine: string;
  readonly weights: string;
  readonly drafter: { readonly mode: DrafterMode; readonly directory: string };
  readonly socket: string;
  /** For the record only: a request's `spec` decides what is drafted. */
  readonly spec: string;
  readonly draftLength: number;
}

/** The staged drafter that a tree's declaration names. */
export function declaredDrafter(root: string): ResidentRequest["drafter"] {
  const { path } = refusing("declaration-missing", () => locateTrack(root));
  if (!existsSync(path))
    refuse("declaration-missing", `There is no ${path} to read the declaration against. Restore it.`);
  return refusing("declaration-invalid", () => {
    const track = readTrack(root);
    const { decoder: mode } = readDeclaration(join(root, DECLARATION_FILE), track);
    return { mode, directory: resolve(root, drafterOf(track, mode).staging_path) };
  });
}

function stateFolder(root: string, env: Environment): string {
  return resolve(env.RESIDENT_UP_LOG_DIR || join(root, ".build/resident"));
}

function stateFiles(folder: string): [path: string, kind: FileKind][] {
  const { pid, group, identity } = STATE_FILES;
  return [
    [join(folder, pid), PID_FILE],
    [join(folder, group), PID_FILE],
    [join(folder, identity), IDENTITY_FILE],
  ];
}

export function identityFile(root: string, env: Environment): string {
  return join(stateFolder(root, env), STATE_FILES.identity);
}

function checkFiles({ engine, weights, drafter, socket }: ResidentRequest): void {
  refusing("bad-argument", () => checkSocketPath(socket));
  if (!isDirectory(dirname(socket)) || lstatSync(socket, { throwIfNoEntry: false })?.isSocket() === false) {
    refuse(
      "bad-argument",
      `A socket cannot be made at ${socket}. Choose an unused name in a folder that exists.`,
    );
  }
  if (!existsSync(join(weights, CONFIG_FILE))) {
    refuse("weights-missing", `${weights} holds no ${CONFIG_FILE}. Run ./setup.sh.`);
  }
  if (!holdsDrafter(drafter.directory)) {
    const script = drafter.mode === "mtp" ? "setup-mtp-head.sh" : "setup-dflash-drafter.sh";
    refuse("drafter-missing", `${drafter.directory} holds no drafter. Run ./${script}.`);
  }
  try {
    accessSync(engine, constants.X_OK);
  } catch {
    refuse("worker-missing", `There is no executable at ${engine}. Run ./setup.sh.`);
  }
}

function checkBox(env: Environment): void {
  const path = gpuLockPath(env);
  const state = refusing("tool-missing", () => lockState(path));
  const remedy = "Take it first: mlxfast gpu-lock -- COMMAND...";
  if (state === "missing") refuse("lock-missing", `There is no GPU lock at ${path}. ${remedy}`);
  if (state === "free") refuse("lock-not-held", `Nothing holds the GPU lock ${path}. ${remedy}`);

  const reader =
    env.RESIDENT_UP_WIRED_LIMIT_READER || (process.platform === "darwin" && "sysctl -n iogpu.wired_limit_mb");
  const limit = reader && outputOf(["/bin/sh", "-c", reader], { env });
  if (reader && !(Number(limit) > 0)) {
    refuse(
      "wired-limit-unpinned",
      `\`${reader}\` gives ${limit || "nothing"}, not a limit above 0. Pin one: sudo sysctl iogpu.wired_limit_mb=MEGABYTES`,
    );
  }
}

/** The control leg runs in the reference tree, and so must read it. */
export function hiddenPaths(root: string, env: Environment): string[] {
  const reference = env.MLXFAST_BASELINE_WORKSPACE;
  const foreign = reference && !isWithin(realPath(root), realPath(reference)) ? [reference] : [];
  return [...HIDDEN.flatMap((name) => env[name] || []), ...foreign];
}

/** No fork, no other program, no network but the socket, no writes but to it and to `scratch`, no reads of `hidden`. */
export function sandboxProfile(
  engine: string,
  socket: string,
  scratch: string,
  hidden: readonly string[] = [],
): string {
  const [program, address, folder, ...unread] = [engine, socket, scratch, ...hidden].map((path) => {
    if (/\p{Cc}/u.test(path))
      refuse("sandbox-profile", `The path ${JSON.stringify(path)} has a control character. Rename it.`);
    return JSON.stringify(realPath(path));
  });
  return [
    "(version 1)",
    "(allow default)",
    "(deny process-fork)",
    "(deny process-exec*)",
    `(allow process-exec (literal ${program}))`,
    "(deny network*)",
    `(allow network-bind network-inbound network-outbound (literal ${address}))`,
    "(deny file-write*)",
    `(allow file-write* (literal "/dev/null") (literal ${address}) (subpath ${folder}))`,
    ...unread.map((path) => `(deny file-read* (subpath ${path}))`),
  ].join("\n");
}

/** Only macOS has a sandbox. */
function wantsSandbox(env: Environment): boolean {
  const setting = env.RESIDENT_UP_SANDBOX || "1";
  if (setting !== "0" && setting !== "1")
    refuse("bad-argument", `RESIDENT_UP_SANDBOX is "${setting}". Give 0 or 1.`);
  if (setting === "0" && env.RUNNER_ENVIRONMENT === "self-hosted") {
    refuse("sandbox-required", "RESIDENT_UP_SANDBOX is 0 on a self-hosted runner. Unset it.");
  }
  if (setting === "0" || process.platform !== "darwin") return false;
  return (
    existsSync(SANDBOX_EXEC) ||
    refuse("sandbox-missing", `There is no ${SANDBOX_EXEC}. Set RESIDENT_UP_SANDBOX=0 for a local run.`)
  );
}

export async function bringUp(request: ResidentRequest, env: Environment): Promise<Resident> {
  const { root, engine, weights, drafter, socket, spec, draftLength } = request;
  const timeoutSeconds = refusing("bad-argument", () =>
    countSetting(env, "RESIDENT_UP_HEALTH_TIMEOUT_S", HEALTH_TIMEOUT_SECONDS),
  );
  checkFiles(request);
  checkBox(env);
  const folder = stateFolder(root, env);
  const scratch = join(folder, `tmp-${randomUUID().slice(0, 8)}`);
  const log = join(folder, "resident.log");
  const sandbox = wantsSandbox(env)
    ? [SANDBOX_EXEC, "-p", sandboxProfile(engine, socket, scratch, hiddenPaths(root, env))]
    : [];
  const other = livingResident(join(folder, STATE_FILES.pid)) ?? livingResident(`${socket}.pid`, socket);
  if (other || (await isListening(socket))) {
    const which = other ? `The resident with the process id ${other}` : `A resident at ${socket}`;
    refuse(
      "resident-already-up",
      `${which} is running. End it with tools/resident-up.sh --stop --socket PATH.`,
    );
  }

  refusing("bad-argument", () => {
    for (const [path, kind] of stateFiles(folder)) checkReplaceable(path, kind);
    checkResidentFiles({ socket, log });
  });

  forgetResident(root, env);
  writing(scratch, () => {
    mkdirSync(folder, { recursive: true });
    mkdirSync(scratch, { mode: 0o700 });
  });
  await using onFailure = new AsyncDisposableStack();
  onFailure.defer(() => rmSync(scratch, { recursive: true, force: true }));
  const resident = onFailure.use(
    await startResident({
      engine: [...sandbox, realPath(engine)],
      ...{ weights, drafter: drafter.directory, socket, log, timeoutSeconds },
      env: { ...env, TMPDIR: scratch },
    }),
  );
  const { pid, hello } = resident;
  for (const name of [STATE_FILES.pid, STATE_FILES.group])
    replaceFile(join(folder, name), `${pid}\n`, PID_FILE);
  const identity = {
    version: 1,
    pid,
    socket,
    engine,
    weights,
    drafter,
    log,
    scratch: basename(scratch),
    hello,
  };
  replaceFile(identityFile(root, env), sortedJson(identity), IDENTITY_FILE);
  replaceFile(`${socket}.ready`, `${spec} ${draftLength} ${pid}\n`, READY_FILE);
  onFailure.move();
  return resident;
}

/** Removes the record and the scratch folder of a resident that has ended. Its log stays. */
export function forgetResident(root: string, env: Environment): void {
  const folder = stateFolder(root, env);
  if (livingResident(join(folder, STATE_FILES.pid))) return;
  const identity = identityFile(root, env);
  const scratch = isOurs(identity, IDENTITY_FILE) && SCRATCH_NAME.exec(readFileSync(identity, "utf8"))?.[1];
  if (scratch) rmSync(join(folder, scratch), { recursive: true, force: true });
  for (const [path, kind] of stateFiles(folder)) removeFile(path, kind);
}
