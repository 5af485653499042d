import { expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { temporaryDirectory } from "../support/packs.ts";
import { textFolder, VOCABULARY } from "../support/scripted.ts";
import { systemSuite } from "../support/system.ts";

const MAIN = `new Worker("./worker.ts").onmessage = ({ data }) => { console.log(JSON.stringify(data)); process.exit(); };`;
const WORKER = `
  import { Replier } from ${JSON.stringify(resolve(import.meta.dir, "../../src/chat/replier.ts"))};
  const replier = new Replier(process.env.MODEL, ${JSON.stringify(VOCABULARY)});
  const rules = (type) => ({ opening: "answer", stop: [], tools: new Map(), schema: { json: JSON.stringify({ type }), begun: "" } });
  const refusal = await replier.guide(rules("banana"), () => {}).catch((error) => error.message);
  const guide = await replier.guide(rules("array"), () => {});
  postMessage([refusal, guide.allows(0x5b), guide.allows(0x7b)]);`;

systemSuite("a compiled executable", () => {
  test("holds a reply to a schema in a worker, and prints nothing of a bad one", async () => {
    const folder = temporaryDirectory();
    writeFileSync(join(folder, "main.ts"), MAIN);
    writeFileSync(join(folder, "worker.ts"), WORKER);
    await Bun.$`${process.execPath} build --compile --minify main.ts worker.ts --outfile app`
      .cwd(folder)
      .quiet();
    const { stdout, stderr } = await Bun.$`${join(folder, "app")}`
      .cwd("/")
      .env({ MODEL: textFolder() })
      .quiet();
    expect(stderr.toString()).toBe("");
    expect(JSON.parse(stdout.toString())).toEqual([
      expect.stringContaining('Unsupported type "banana"'),
      true,
      false,
    ]);
  });
});
