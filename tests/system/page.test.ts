// The chat page in Chromium, from a compiled server. MLXFAST_SCREENSHOTS names a folder for images of it.

import { afterAll, beforeAll, expect, test } from "bun:test";
import { join } from "node:path";
import { encode } from "fast-png";
import { chromium } from "playwright-core";
import { serving, until } from "../server/harness.ts";
import { launchScripted, program } from "../support/programs.ts";
import { systemSuite } from "../support/system.ts";

const MARKDOWN = `## Binary search

It halves a **sorted** list until *one* item is left, in \`O(log n)\` steps &amp; no extra space.

\`\`\`python
def search(items, wanted):
    low, high = 0, len(items)  # the answer is always somewhere in the half-open range from low to high
    return low if a < b and c > d else "&amp;"
\`\`\`

| Items | Steps |
|---|--:|
| 1,000 | 10 |
| 1,000,000 | 20 |

1. Compare with the middle.
2. Keep one half.
   - [x] Sorted first

> See [the notes](https://notes.example/a?b=1&c=2).`;

const MARKUP = `<script>document.title = "ran"</script>

<img src="x" onerror="document.title = 'ran'"> and <b>bold</b>

[one](javascript:alert(1)) [two](&#106;avascript:alert(1)) [three](data:text/html,x) <javascript:alert(1)>
![four](https://images.example/a.png) &lt;i&gt;five`;

const RULES = [
  { when: "endless", think: "", say: "On and on. ".repeat(5000) },
  { when: "<|image_pad|>", say: "A gradient." },
  { when: "markup", think: "<i>thought</i>", say: MARKUP },
  { think: "They want the idea first, and then code.\nKeep it short.", say: MARKDOWN },
];

const data = Uint8Array.from({ length: 96 * 64 * 3 }, (_, i) => [((i / 3) % 96) * 2.6, i / 72, 160][i % 3]);
const PNG = Buffer.from(encode({ width: 96, height: 64, channels: 3, data }));

systemSuite("the chat page", () => {
  let browser = null;
  let server = null;
  beforeAll(async () => {
    server = await launchScripted({
      rules: RULES,
      model: { delivery: "draft", stepMs: 8, vision: true, context: 100_000 },
    });
    // The browser can resolve no name, so nothing that a test shows it can leave the machine.
    const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
    browser = await chromium.launch({ executablePath: program("chromium", "Install chromium."), args });
  });
  afterAll(() => Promise.all([browser?.close(), server?.kill()]));

  async function open(options = {}, url = server.url) {
    const page = await browser.newPage({ viewport: { width: 1000, height: 900 }, ...options });
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
    await page.goto(url);
    const send = async (text) => {
      await page.fill("#text", text);
      await page.press("#text", "Enter");
    };
    const ask = async (text) => {
      await send(text);
      await page.waitForSelector("#send");
    };
    const folder = process.env.MLXFAST_SCREENSHOTS;
    const shot = (name) => folder && page.screenshot({ path: join(folder, `${name}.png`) });
    const texts = (selector) => page.locator(selector).allTextContents();
    return { page, faults, send, ask, shot, texts, [Symbol.asyncDispose]: () => page.close() };
  }

  test("shows Markdown, folds the thinking, and gives the speed", async () => {
    await using tab = await open();
    await tab.page.waitForSelector("#synthetic");
    await tab.shot("empty");
    await tab.ask("How does binary search work?");
    expect(await tab.texts(".answer :is(h2, strong, em, td, a)")).toEqual([
      "Binary search",
      "sorted",
      "one",
      "1,000",
      "10",
      "1,000,000",
      "20",
      "the notes",
    ]);
    expect((await tab.texts(".answer p"))[0]).toEndWith("steps & no extra space.");
    expect((await tab.texts("pre"))[0]).toEndWith('a < b and c > d else "&amp;"');
    expect(await tab.page.getAttribute(".answer a", "href")).toBe("https://notes.example/a?b=1&c=2");
    expect(await tab.page.isVisible(".thinking div")).toBe(false);
    await tab.page.click("summary");
    expect(await tab.page.innerText(".thinking div")).toBe(RULES[3].think);
    await tab.shot("light");
    await tab.ask("Again");
    expect((await tab.texts(".speed"))[1]).toMatch(
      /^[\d.]+ tok\/s · \d+ tokens · prompt \d+ \(\d+ cached\)$/,
    );
    await tab.page.click("#clear");
    expect(await tab.texts("article")).toEqual([]);
    expect(tab.faults).toEqual([]);
  });

  test("text stays text, even without the content security policy", async () => {
    expect((await fetch(server.url)).headers.get("content-security-policy")).toStartWith(
      "default-src 'none'",
    );
    await using tab = await open({ bypassCSP: true });
    await tab.ask("<u>markup</u>");
    await tab.shot("markup");
    expect(await tab.page.locator("#log :is(script, img, b, i, u)").count()).toBe(0);
    expect(await tab.page.$$eval("#log a", (links) => links.map(({ href }) => href))).toEqual([
      "https://images.example/a.png",
    ]);
    const shown = await tab.page.textContent("#log");
    for (const text of ["<u>markup</u>", "<i>thought</i>", "<script>", "<b>bold</b>", "<i>five"])
      expect(shown).toContain(text);
    expect([await tab.page.title(), tab.faults]).toEqual(["mlxfast", []]);
  });

  test("streams with a live speed on a dark phone, and stops", async () => {
    await using tab = await open({ viewport: { width: 360, height: 740 }, colorScheme: "dark" });
    await tab.ask("How does binary search work?");
    await tab.send("Now something endless");
    await tab.page.waitForSelector("[aria-busy=true] .speed:has-text('tok/s')");
    await tab.page.waitForSelector("[aria-busy=true] .answer p");
    await tab.shot("phone");
    expect(
      await tab.page.$$eval(
        "html, main",
        (all) => all.filter((one) => one.scrollWidth > one.clientWidth).length,
      ),
    ).toBe(0);
    await tab.page.click("#stop");
    await until(() => server.log().includes(" 499 "));
    await tab.page.waitForSelector(".speed:has-text('Stopped')");
    expect(tab.faults).toEqual([]);
  });

  test("takes images from a file and from the clipboard, and gives back a refused message", async () => {
    await using tab = await open({ colorScheme: "dark" });
    const { page } = tab;
    await page.waitForSelector("#attach");
    await page.setInputFiles("#files", { name: "a.png", mimeType: "image/png", buffer: PNG });
    await page.$eval(
      "#text",
      (box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([Uint8Array.from(bytes)], "b.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
      },
      [...PNG],
    );
    await page.waitForSelector("#tray button:nth-child(2)");
    await tab.ask("What are these?");
    expect([await page.locator(".user img").count(), await tab.texts(".answer")]).toEqual([
      2,
      ["A gradient."],
    ]);

    await page.setInputFiles("#files", { name: "c.png", mimeType: "image/png", buffer: PNG.subarray(0, 60) });
    await page.waitForSelector("#tray button");
    await tab.ask("And this?");
    await tab.shot("images");
    expect(await page.textContent("#notice")).toMatch(/image/i);
    expect([await page.inputValue("#text"), await page.locator("#tray img").count()]).toEqual([
      "And this?",
      1,
    ]);
  });

  test("asks for the key", async () => {
    await using locked = serving("</think>Welcome.", { apiKeys: ["sesame"] });
    await using tab = await open({}, locked.url);
    for (const [key, outcome] of [
      ["wrong", "#key-note:has-text('refused')"],
      ["sesame", "#model:has-text('scripted')"],
    ]) {
      await tab.page.fill("#key", key);
      await tab.page.press("#key", "Enter");
      await tab.page.waitForSelector(outcome);
      await tab.shot(`key-${key}`);
    }
    await tab.ask("Hello");
    expect(await tab.texts(".answer")).toEqual(["Welcome."]);
  });
});
