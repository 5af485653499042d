// The real Claude Code and Codex, with the settings that docs/agents.md gives.

import { expect, test } from "bun:test";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { callText } from "../server/harness.ts";
import { temporaryDirectory } from "../support/packs.ts";
import { program, scriptedServerPath } from "../support/programs.ts";
import { systemSuite } from "../support/system.ts";

const INSTALL = "docs/agents.md says which versions to install.";
const DOCS = readFileSync(join(import.meta.dir, "../../docs/agents.md"), "utf8");
/** New user, network and process namespaces, so that nothing gets out and nothing outlives the test. */
const UNSHARE = ["unshare", "-rn", "--pid", "--mount-proc", "--kill-child"];
const HANG_MS = 180_000;
const SECRET = "marmalade-4711";
const TASK = "Read note.txt, then write greet.py.";
const SOURCE = 'def greet():\n    return "naïve 🦩 </parameter>"\n';
const DONE = "The note is read and greet.py is written.";

function documented(language) {
  return new RegExp(`\`\`\`${language}\\n(.*?)\`\`\``, "s").exec(DOCS)[1];
}

function scratch() {
  const root = temporaryDirectory();
  const [home, work] = ["home", "work"].map((name) => join(root, name));
  for (const folder of [home, work, join(root, "tmp"), join(home, ".claude"), join(home, ".codex")])
    mkdirSync(folder);
  writeFileSync(join(work, "note.txt"), `${SECRET}\n`);
  writeFileSync(join(home, ".claude/settings.json"), documented("json"));
  writeFileSync(join(home, ".codex/config.toml"), documented("toml"));
  return { root, home, work };
}

/** Runs the agent and the server in a network of their own, which has only loopback. */
async function runAgent({ root, home, work }, command, settings) {
  const promptsTo = join(root, "prompts.json");
  const server = [await scriptedServerPath(), JSON.stringify({ ...settings, port: 11688, promptsTo })];
  const isolate = `${program("ip", "Install iproute2.")} link set lo up && exec "$@"`;
  const child = Bun.spawn([...UNSHARE, "sh", "-c", isolate, "sh", ...server, ...command], {
    timeout: HANG_MS,
    killSignal: "SIGKILL",
    cwd: work,
    env: {
      HOME: home,
      TMPDIR: join(root, "tmp"),
      PATH: `${dirname(program("node", INSTALL))}:/usr/bin:/bin`,
    },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const [stdout, stderr, code] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  return { stdout, stderr, code, prompts: JSON.parse(readFileSync(promptsTo, "utf8")) };
}

/** The second turn must start with all of the first, or an agent's every step would be a cold prefill. */
function expectFinished({ stdout, stderr, code, prompts }, work) {
  expect(code, stderr).toBe(0);
  expect(stdout).toContain(DONE);
  expect(stderr).not.toMatch(/^\/v1\/\S+ [45]\d\d/m);
  expect(readFileSync(join(work, "greet.py"), "utf8")).toBe(SOURCE);
  const turns = prompts.filter((prompt) => prompt.includes(TASK) && prompt.includes("<tools>"));
  expect(turns).toHaveLength(3);
  expect(turns[1]).toStartWith(turns[0]);
  expect(turns[2]).toStartWith(turns[1]);
  expect(turns[2]).toContain("First the note.");
}

systemSuite("coding agents", () => {
  test("Claude Code reads a file and writes another", async () => {
    const place = scratch();
    const rules = [
      { when: "def greet", say: DONE },
      { when: SECRET, say: callText("Write", { file_path: join(place.work, "greet.py"), content: SOURCE }) },
      { think: "First the note.", say: callText("Bash", { command: "cat note.txt", timeout: "5000.0" }) },
    ];
    const command = [program("claude", INSTALL), "-p", TASK, "--allowedTools", "Bash(cat:*)", "Write"];
    expectFinished(await runAgent(place, command, { rules, model: { delivery: "draft" } }), place.work);
  });

  test.each([
    ["claude", ["-p", TASK], "Prompt is too long"],
    ["codex", ["exec", "--skip-git-repo-check", TASK], "ran out of room in the model's context window"],
  ])("%s recognises a full context", async (name, args, ownWords) => {
    const settings = { rules: [{ say: DONE }], model: { context: 2000 } };
    const { stdout, stderr } = await runAgent(scratch(), [program(name, INSTALL), ...args], settings);
    expect(stdout + stderr).toContain(ownWords);
  });

  test("Codex reads a file and writes another", async () => {
    const place = scratch();
    const added = SOURCE.trimEnd().replaceAll(/^/gm, "+");
    const patch = `apply_patch <<'END'\n*** Begin Patch\n*** Add File: greet.py\n${added}\n*** End Patch\nEND`;
    const rules = [
      { when: "def greet", say: DONE },
      { when: SECRET, say: callText("exec_command", { cmd: patch }) },
      {
        think: "First the note.",
        say: callText("exec_command", { cmd: "cat note.txt", yield_time_ms: "5000.0" }),
      },
    ];
    const command = [
      program("codex", INSTALL),
      "exec",
      "--skip-git-repo-check",
      "-s",
      "workspace-write",
      TASK,
    ];
    expectFinished(await runAgent(place, command, { rules, model: { delivery: "draft" } }), place.work);
  });
});
