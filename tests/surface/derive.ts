// What the code offers, in the shape of the tables of docs/surface.md: a row's name, and its items.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { runCommand } from "citty";
import manifest from "../../package.json";
import { builtInTrack } from "../../src/bench/track.ts";
import { deviceArgs } from "../../src/cli/device-options.ts";
import { isScript } from "../../src/cli/script.ts";
import { workerCommand } from "../../src/cli/worker-options.ts";
import { Request } from "../../src/protocol/wire.ts";
import { chatCompletions } from "../../src/server/apis/chat-request.ts";
import { completions } from "../../src/server/apis/completions-request.ts";
import { messages } from "../../src/server/apis/messages-request.ts";
import { responses } from "../../src/server/apis/responses-request.ts";
import { Failure } from "../../src/server/failure.ts";
import { Ledger } from "../../src/server/ledger.ts";
import { DEFAULT_LIMITS } from "../../src/server/limits.ts";
import { Metrics } from "../../src/server/metrics.ts";
import { routes } from "../../src/server/routes.ts";
import { locateModel, MODEL_NAMES } from "../../src/setup/models.ts";
import { downloadSettings } from "../../src/setup/settings.ts";
import { transform } from "../support/file-jobs.ts";
import { temporaryDirectory, tinyDrafterDirectory, tinyPackDirectory } from "../support/packs.ts";
import { openTypes, ROOT } from "./types.ts";

const read = (path) => readFileSync(join(ROOT, path), "utf8");
const filesOf = (...globs) => globs.flatMap((glob) => [...new Bun.Glob(glob).scanSync(ROOT)]).sort();
const found = (text, pattern) => [...new Set([...text.matchAll(pattern)].map(([, item]) => item))];
const commandNamed = async (name) => (await import(`../../src/cli/${name}.ts`)).default;

async function printedBy(work) {
  const { write } = process.stdout;
  let text = "";
  process.stdout.write = (piece) => {
    text += piece;
    return true;
  };
  try {
    await work();
  } finally {
    process.stdout.write = write;
  }
  return text;
}

function flagsOf({ args = {} }) {
  return Object.entries(args).flatMap(([name, { type, valueHint = "", alias = [], description = "" }]) => {
    if (type === "positional") return name.toUpperCase();
    if (description.startsWith("Refused")) return [];
    const value = /^[a-z\d]+(\|[a-z\d]+)+$/.test(valueHint) ? `=${valueHint.replaceAll("|", "/")}` : "";
    return [`--${name}${value}`, ...[alias].flat().map((short) => `-${short}`)];
  });
}

/** A script reads its own arguments, so they are taken from its usage, with any choice of verbs. */
async function scriptFlagsOf(script) {
  const usage = await printedBy(() => script.main(["--help"]));
  const verbs = found(usage, /\.sh ([a-z-]+(?:\|[a-z-]+)+)$/gm).flatMap((choice) => choice.split("|"));
  return [...found(usage, /(--(?!help)[a-z][\w-]*)/g), ...verbs];
}

export async function commands() {
  const rows = {};
  const verbs = found(read("src/cli/worker-options.ts"), /^ {2}"?([a-z-]+)"?: \{\n {4}description/gm);
  for (const verb of ["runtime-worker", ...verbs])
    rows[`bench-worker ${verb}`] = flagsOf(workerCommand([verb]));
  for (const name of found(read("src/cli/main.ts"), /^ {2}"?([a-z-]+)"?: (?:lazy|async)/gm)) {
    const command = rows[`bench-worker ${name}`] ? workerCommand([name]) : await commandNamed(name);
    rows[`mlxfast ${name}`] = isScript(command) ? await scriptFlagsOf(command) : flagsOf(command);
  }
  // It only refuses.
  delete rows["mlxfast mtp-verify"];
  return rows;
}

export function programs() {
  const wrappers = filesOf("tools/*.sh").flatMap((path) =>
    found(read(path), /run-command\.sh" ([\w-]+)/g).map((name) => [path, [`mlxfast ${name}`]]),
  );
  return {
    Executables: Object.keys(manifest.bin),
    Scripts: filesOf("*.sh"),
    ...Object.fromEntries(wrappers),
  };
}

const OURS =
  "(?:MLXFAST|BENCH_WORKER|BENCHD|HF|RESIDENT_UP|RESIDENT_IDENTITY|SPEC_DECLARATION|R2)_[A-Z0-9_]+";
/** The ways in which a variable is read or handed on. A mention in a message is none of them. */
const READINGS = [
  /\benv(?:\.|, ")([A-Z][A-Z0-9_]+)/g,
  /\bplace\.([A-Z][A-Z0-9_]+)/g,
  new RegExp(`(?<!prefix[:= ]+)"(${OURS})"`, "g"),
  new RegExp(`\\b(${OURS}):[ -]`, "g"),
  /"(BENCHCTL)"/g,
];

export function variables() {
  const sources = filesOf(
    "src/**/*.ts",
    "tools/{bin,native}/*.ts",
    "tools/{bootstrap,run-command}.sh",
    "*.sh",
  );
  const names = sources.map(read).flatMap((text) => READINGS.flatMap((pattern) => found(text, pattern)));
  // These build their variables' names.
  const env = new Proxy({}, { get: (_, name) => void names.push(name) });
  for (const model of MODEL_NAMES) locateModel(model, builtInTrack(), env);
  downloadSettings(env);
  for (const name of Object.keys(deviceArgs)) names.push(`BENCH_WORKER_${name.toUpperCase()}`);
  return [...new Set(names)];
}

export function server() {
  const app = routes({}, { hosts: [], origins: [], limits: DEFAULT_LIMITS }, new Ledger());
  const served = app.routes.filter(({ method, path }) => method !== "ALL" && !path.startsWith("/page/"));
  const rows = {};
  const add = (row, item) => {
    rows[row] = [...(rows[row] ?? []), item];
  };
  for (const { method, path } of served) add(method, path.replace(/:id.*/, "NAME"));
  const metrics = new Metrics();
  metrics.countRequest("/", 200);
  const page = metrics.render({});
  for (const [, name, type] of page.matchAll(/^# TYPE (\S+) (\S+)$/gm)) {
    const labels = found(new RegExp(`^${name}\\{(.*)\\}`, "m").exec(page)?.[1] ?? "", /(\w+)=/g);
    add(type, labels.length > 0 ? `${name}{${labels}}` : name);
  }
  for (const status of found(read("src/server/failure.ts"), /^ {2}(\d{3}): \[/gm)) {
    const { openai, anthropic } = new Failure(Number(status), "");
    rows[status] = [...new Set([openai.type, openai.code, anthropic.type])].filter(Boolean);
  }
  return rows;
}

/** The fields that an API looks for in a sound body, less those that it looks for only to refuse them. */
function fieldsReadBy(api, sound) {
  const setting = { model: "model", limits: DEFAULT_LIMITS };
  const fields = new Set();
  const get = (body, field) => fields.add(field) && body[field];
  api(new Proxy(sound, { get }), setting);
  return [...fields].filter((field) => {
    try {
      return api({ ...sound, [field]: 2 }, setting);
    } catch (error) {
      return !error.message.includes("not supported");
    }
  });
}

export function requestFields() {
  const chat = { messages: [{ role: "user", content: "Hello" }] };
  return {
    "/v1/chat/completions": fieldsReadBy(chatCompletions, chat),
    "/v1/completions": fieldsReadBy(completions, { prompt: "Hello" }),
    "/v1/responses": fieldsReadBy(responses, { input: "Hello" }),
    "/v1/messages": fieldsReadBy(messages, chat),
  };
}

export function protocol() {
  return { Kinds: Request.shape.kind.options.filter((kind) => kind !== "cohort_reference_replay") };
}

async function keysPrintedBy(name, rawArgs) {
  const json = JSON.parse(await printedBy(async () => runCommand(await commandNamed(name), { rawArgs })));
  const inner = Object.keys(json.memory ?? {}).map((key) => `memory.${key}`);
  return [...Object.keys(json), ...inner].map((key) => (key === "version" ? `version=${json.version}` : key));
}

const REPORTS = {
  "bench --json": ["src/measure/speed-report.ts", "SpeedReport"],
  "bench-serve --json": ["src/measure/serve-report.ts", "ServeReport"],
  "perplexity --json": ["src/measure/quality-report.ts", "QualityReport"],
  benchmark: ["src/bench/score.ts", "Score"],
};

export async function outputs() {
  await using types = await openTypes();
  const rows = {};
  for (const [row, [file, name]] of Object.entries(REPORTS))
    rows[row] = await types.fieldsOf((await types.exportsOf(file)).get(name));
  const [reference, weights] = [tinyPackDirectory(), join(temporaryDirectory(), "weights")];
  transform({ reference, output: weights });
  return {
    ...rows,
    benchmark: rows.benchmark.filter((field) => !field.startsWith("metrics.")),
    "benchmark, in metrics": rows.benchmark.flatMap((field) => /^metrics\.(.*)/.exec(field)?.[1] ?? []),
    "inspect MODEL --json": await keysPrintedBy("inspect", [reference, "--json"]),
    "inspect DRAFTER --json": await keysPrintedBy("inspect", [
      ...[tinyDrafterDirectory("mtp"), "--model", reference, "--json"],
    ]),
    "verify-transform": await keysPrintedBy("verify-transform", [
      "--reference",
      reference,
      "--weights",
      weights,
    ]),
  };
}

export async function library() {
  await using types = await openTypes();
  const exported = await types.exportsOf("src/index.ts");
  const named = [...exported.values()];
  const rows = {
    "Entry points": Object.keys(manifest.exports),
    Values: Object.keys(await import("../../src/index.ts")),
  };
  for (const [name, type] of exported) {
    const signature = await types.signatureOf(type);
    const members = await types.membersOf(type);
    const choices = await types.choicesOf(type);
    if (signature) rows[name] = [signature];
    else if (choices.length > 0) rows[name] = choices;
    else if (members.length === 1) rows[name] = await types.fieldsOf(type, named);
    else {
      for (const member of members) {
        const alias = [...exported].find(([, other]) => other === member)?.[0];
        const [tag, ...fields] = await types.fieldsOf(member, named);
        if (alias) rows[name] = [...(rows[name] ?? []), alias];
        else rows[`${name} ${tag}`] = fields;
      }
    }
  }
  for (const name of ["EngineError", "PromptTooLong"])
    rows[name] = rows[name].flatMap((field) =>
      /^(stack|cause)\?$/.test(field) ? [] : field.replace(/^code=.*/, "code"),
    );
  return rows;
}
