// The chat page in Chromium, over scripted models and over the trained one.

import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { encode } from "fast-png";
import { serving, until } from "../server/harness.ts";
import { archiveOf, fileOf, longAnswer, PHONE, sharedBrowser } from "../support/browser.ts";
import { temporaryDirectory } from "../support/packs.ts";
import { launch, launchScripted, program } from "../support/programs.ts";
import { systemSuite } from "../support/system.ts";
import { onTrainedModel } from "../support/trained.ts";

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
![four](https://images.example/a.png) &lt;i&gt;five

$\\href{https://links.example}{x}$ $$x \\tag{1}\\label{text}$$ $\\text{<u>x</u>}$

\`\`\`html
<b>six</b>
\`\`\``;

const THOUGHT = "They want the idea first, and then code.\nKeep it short.";
const RULES = [
  { when: "endless", think: "", say: "On and on. ".repeat(5000) },
  { when: "<|image_pad|>", say: "A gradient." },
  { when: "markup", think: "<i>thought</i>", say: MARKUP },
  { when: "binary", think: THOUGHT, say: MARKDOWN },
  { say: "Yes." },
];

const data = Uint8Array.from({ length: 96 * 64 * 3 }, (_, i) => [((i / 3) % 96) * 2.6, i / 72, 160][i % 3]);
const PNG = Buffer.from(encode({ width: 96, height: 64, channels: 3, data }));
const SAMPLE = join(import.meta.dir, "../surface/samples/chats-1.json");

/** Says "Answer 1", then "Answer 2", and so on. */
function counting(options) {
  let answers = 0;
  return serving(() => `</think>Answer ${++answers}`, options);
}

systemSuite("the chat page", () => {
  const open = sharedBrowser();
  /** The compiled one. */
  let server = null;
  beforeAll(async () => {
    const model = { delivery: "draft", stepMs: 4, vision: true, context: 100_000 };
    server = await launchScripted({ rules: RULES, model });
  });
  afterAll(() => server?.kill());

  describe("an answer", () => {
    test("has its Markdown, its folded thinking and its speed", async () => {
      await using tab = await open(server.url);
      await tab.page.waitForSelector("#synthetic");
      await tab.shot("empty");
      await tab.ask("How does binary search work?");
      expect((await tab.texts(".answer :is(h2, strong, em, td, a)")).join("|")).toBe(
        "Binary search|sorted|one|1,000|10|1,000,000|20|the notes",
      );
      expect((await tab.texts(".answer p"))[0]).toEndWith("steps & no extra space.");
      expect((await tab.texts("pre"))[0]).toEndWith('a < b and c > d else "&amp;"');
      expect(await tab.texts(".hljs-keyword")).toEqual(["def", "return", "if", "and", "else"]);
      expect(await tab.page.getAttribute(".answer a", "href")).toBe("https://notes.example/a?b=1&c=2");
      expect(await tab.page.isVisible(".thinking div")).toBe(false);
      await tab.page.click("summary");
      expect(await tab.page.innerText(".thinking div")).toBe(THOUGHT);
      await tab.shot("light");
      await tab.ask("Again");
      expect((await tab.texts(".speed"))[1]).toMatch(
        /^[\d.]+ tok\/s · \d+ tokens · prompt \d+ \(\d+ cached\)$/,
      );
      expect(tab.faults).toEqual([]);
    });

    test("stays text, even without the content security policy", async () => {
      expect((await fetch(server.url)).headers.get("content-security-policy")).toStartWith(
        "default-src 'none'",
      );
      await using tab = await open(server.url, { bypassCSP: true });
      await tab.ask("<u>markup</u>");
      expect(await tab.page.locator("body :is(script, img, b, i, u)").count()).toBe(0);
      expect(await tab.page.$$eval("#log [href]", (links) => links.map(({ href }) => href))).toEqual([
        "https://images.example/a.png",
      ]);
      expect(await tab.page.locator("#log [id]").count()).toBe(0);
      const shown = await tab.page.textContent("#log");
      for (const text of [
        "<u>markup</u>",
        "<i>thought</i>",
        "<script>",
        "<b>bold</b>",
        "<i>five",
        "<b>six</b>",
      ])
        expect(shown).toContain(text);
      expect([await tab.page.title(), tab.faults]).toEqual(["<u>markup</u> · mlxfast", []]);
    });

    test("keeps the characters that were meant as text, and typesets maths", async () => {
      const literal = [
        "2*3*4",
        "10~15 min at 180~200 C",
        "C:\\Users\\me\\.ssh",
        "\\\\server\\share\\_old and C:\\*.txt and %TEMP%\\$x in C:\\dir\\\nnext",
        "2**3**4, (a+b)*c*(d) and x[i]*y[j]*z",
        "src/**/*.ts, __init__.py and \\d+\\.\\d+",
        "It costs $5 or $10, in $HOME/$USER",
        "handlers[i](event)",
        "[1]: the source",
        "Total\n=",
        "| a | b |\n|---|---|\n| x | y | z |",
        "$\\frac{1}{$",
      ];
      const typeset = [
        ["$a*b*c$", "a∗b∗c"],
        ["\\(x\\)", "x"],
        ["So:\n$$\na\n=\nb\n+ c\n$$", "a=b+c"],
        ["1. Then\n   \\[\n   u_1\n   - v_1\n   \\]", "u1−v1"],
        ["**Take $p*q$ and** go", "p∗q"],
        ["$ y^2 $", "y2"],
        ["$50% + 1$", "50%+1"],
      ];
      const marked = "**Bold**, (*slanted*), ~~gone~~, 2 \\* 3, 这是**重点**。";
      const say = [...literal, ...typeset.map(([source]) => source), marked].join("\n\n");
      await using scripted = serving(`</think>${say}`, { model: { bytes: true, stepMs: 1 } });
      await using tab = await open(scripted.url);
      await tab.ask("Go");
      await tab.shot("maths");
      const sections = await tab.page.locator(".answer > *").allInnerTexts();
      expect(sections.slice(0, literal.length).map((text) => text.trim())).toEqual(literal);
      expect(await tab.texts("math")).toEqual(typeset.map(([, shown]) => shown));
      expect(await tab.texts(".answer > :last-child :is(strong, em, del)")).toEqual([
        "Bold",
        "slanted",
        "gone",
        "重点",
      ]);
      expect(sections.at(-1)).toContain("2 * 3");
      expect(tab.faults).toEqual([]);
    });

    test("gives a Makefile in a list to the clipboard exactly, also while it streams", async () => {
      const code = `all:\tmain.o  \n\tcc -o all\tmain.o\n\n${"\techo on\n".repeat(40)}\t \nclean:\n\trm all`;
      const say = `1. Write this:\n\n   \`\`\`make\n${code.replace(/^(?=.)/gm, "   ")}\n   \`\`\`\n2. Run it.`;
      await using scripted = serving(`</think>${say}`, { model: { bytes: true, stepMs: 4 } });
      await using tab = await open(scripted.url);
      const copied = async () => {
        await tab.page.dispatchEvent("figure button", "click");
        return tab.page.evaluate(() => navigator.clipboard.readText());
      };
      await tab.send("Go");
      await tab.page.waitForSelector("[aria-busy=true] code:has-text('echo')");
      const part = await copied();
      expect([part.length > 40, part]).toEqual([true, code.slice(0, part.length)]);
      await tab.page.waitForSelector("#send");
      expect(await copied()).toBe(code);
      expect(await tab.page.locator("ol > li").count()).toBe(2);
    });

    test("shows its prefill, and then the engine's figures", async () => {
      await using scripted = serving("</think>Yes.", { model: { prefillMs: 1500 } });
      await using tab = await open(scripted.url);
      await tab.page.click("#monitor-button");
      await tab.send("Hello");
      await tab.page.waitForSelector("progress[value]:not([value='0'])");
      expect((await tab.texts(".speed"))[0]).toMatch(/^Reading the prompt: \d+ of \d+ tokens/);
      await tab.page.waitForSelector("#monitor :text('Decode')");
      expect((await tab.texts("#monitor dt")).join()).toMatch(/Drafts accepted.*Prefix cache,Device memory/);
    });
  });

  describe("stored chats", () => {
    test("a reload and New chat keep the chat and the draft", async () => {
      await using tab = await open(server.url);
      const { page } = tab;
      await tab.ask("First");
      await page.setInputFiles("#files", fileOf("a.txt", "text"));
      await page.waitForSelector("#tray button");
      await page.fill("#text", "half a thought");
      await page.reload();
      await page.waitForSelector(".answer");
      await page.waitForSelector("#tray button");
      expect([await tab.texts(".user, .answer"), await page.inputValue("#text")]).toEqual([
        ["First", "Yes."],
        "half a thought",
      ]);
      await page.click("#new");
      expect([await tab.texts("article"), await page.inputValue("#text")]).toEqual([[], "half a thought"]);

      await tab.send("Something endless");
      await page.waitForSelector(".answer p");
      await page.click("#chats a:text('First')");
      await page.waitForSelector(".answer:has-text('Yes.')");
      await page.goBack();
      await page.waitForSelector("[aria-busy=true] .answer p");
      await page.reload();
      await page.waitForSelector(".speed:has-text('Interrupted')");
      expect((await tab.texts(".answer"))[0]).toStartWith("On");
      expect(await tab.texts("#chats a")).toEqual(["Something endless", "First"]);
    });

    test("an edit, a new answer and a second tab each add a branch, and lose none", async () => {
      await using scripted = counting();
      await using tab = await open(scripted.url);
      const { page } = tab;
      await tab.ask("One");
      await tab.settled(() => page.click("[aria-label=Regenerate]"));
      expect([tab.sent(), await tab.texts(".answer, .pager")]).toEqual([["One"], ["Answer 2", "‹2/2›"]]);
      await page.click(".question [aria-label=Edit]");
      await page.fill(".editor textarea", "Uno");
      await tab.settled(() => page.keyboard.press("Enter"));
      expect([tab.sent(), await tab.texts(".user, .answer")]).toEqual([["Uno"], ["Uno", "Answer 3"]]);
      await page.click(".question [aria-label='Previous version']");
      await page.click(".reply [aria-label='Previous version']");
      await page.click(".reply [aria-label=Edit]");
      await page.fill(".editor textarea", "Mine");
      await page.keyboard.press("Enter");
      await page.waitForSelector(".speed:text('Edited')");

      const other = await tab.context.newPage();
      await other.goto(page.url());
      await other.waitForSelector(".answer");
      await other.fill("#text", "From the other tab");
      await other.press("#text", "Enter");
      await other.waitForSelector(".reply:has-text('Answer 4') [aria-label=Regenerate]");
      await tab.ask("Two");
      expect(tab.sent()).toEqual(["One", "Mine", "Two"]);
      await page.reload();
      await page.click(".question:has-text('Two') [aria-label='Next version']");
      expect(await tab.texts(".user, .answer")).toEqual(["One", "Mine", "From the other tab", "Answer 4"]);
    });

    test("chats 1 open whole, and are exported, renamed and deleted; another file changes nothing", async () => {
      await using tab = await open(server.url);
      const { page } = tab;
      const sample = JSON.parse(readFileSync(SAMPLE, "utf8"));
      const download = async (selector) => {
        const [file] = await Promise.all([page.waitForEvent("download"), page.click(selector)]);
        return readFileSync(await file.path(), "utf8");
      };
      await page.setInputFiles("#archive", SAMPLE);
      await page.click("#chats a");
      await page.waitForSelector(".speed:has-text('75% of drafts')");
      const cycle = JSON.stringify(sample).replace('"parent":null', '"parent":"b"');
      for (const [content, message] of [
        [JSON.stringify({ ...sample, version: 2 }), "a later mlxfast"],
        [cycle, "is damaged"],
        ["[1", "is damaged"],
      ]) {
        await page.setInputFiles("#archive", fileOf("x.json", content));
        await page.waitForSelector(`#notice :text('${message}')`);
      }
      expect(JSON.parse(await download("#export-all"))).toEqual(sample);
      expect(await download("#export")).toMatch(
        /^# Primes\n\n## You\n.*n\.txt.*Is it prime\?\n\n## sample\n\nYes\.\n$/s,
      );
      page.on("dialog", (dialog) => dialog.accept("Seven"));
      await page.click("#rename");
      await page.waitForSelector("#chats a:text('Seven')");
      const other = await tab.context.newPage();
      await other.goto(page.url());
      await other.waitForSelector(".answer");
      await page.click("#delete");
      await other.waitForSelector(".welcome");
      await page.waitForSelector("#chats p");
      expect(JSON.parse(await download("#export-all")).chats).toEqual([]);
    });

    test("one of 200 is found by keyboard, and a long answer redraws only its end", async () => {
      await using scripted = serving(`</think>${longAnswer(30)}`, {
        model: { delivery: "draft", stepMs: 1 },
      });
      await using tab = await open(scripted.url, PHONE);
      const { page } = tab;
      await page.setInputFiles("#archive", archiveOf(200));
      await page.waitForSelector("#chats a:nth-child(200)", { state: "attached" });
      await page.keyboard.press("Control+k");
      await tab.shot("phone-chats");
      await page.keyboard.type("137 ANSWER");
      await page.waitForSelector("#chats a:only-child");
      for (const key of ["ArrowDown", "Enter"]) await page.keyboard.press(key);
      await page.waitForSelector(".answer:has-text('The answer is 137.')");
      await page.keyboard.type("More\n");
      const first = await page.waitForSelector(".answer figure");
      await page.waitForSelector("#send");
      expect([await first.evaluate((node) => node.isConnected), await tab.overflows()]).toEqual([
        true,
        false,
      ]);
      const streamed = await page.innerHTML(".reply:last-child .answer");
      await page.reload();
      expect(await page.innerHTML(".reply:last-child .answer")).toBe(streamed);
      expect([await page.locator("math").count(), tab.faults]).toEqual([60, []]);
    });
  });

  describe("sending", () => {
    test("a double click on Send gives one answer", async () => {
      await using scripted = counting({ model: { prefillMs: 300 } });
      await using tab = await open(scripted.url);
      await tab.page.fill("#text", "Hello");
      await tab.settled(() => tab.page.dblclick("#send", { delay: 20 }));
      expect([await tab.texts(".user, .answer"), tab.requests.length]).toEqual([["Hello", "Answer 1"], 1]);
    });

    test("a question that is stopped or reloaded before its first token returns to the box", async () => {
      await using scripted = counting({ model: { prefillMs: 1e9 } });
      await using tab = await open(scripted.url);
      const { page } = tab;
      await tab.send("First");
      await page.waitForSelector(".speed:has-text('Reading')");
      await page.keyboard.press("Escape");
      await page.waitForSelector("#send");
      expect([await page.inputValue("#text"), await tab.texts("article")]).toEqual(["First", []]);
      await tab.send("Second");
      await page.waitForSelector(".speed:has-text('Reading')");
      expect(tab.sent()).toEqual(["Second"]);
      await page.reload();
      expect(await page.inputValue("#text")).toBe("Second");
    });

    test("Send and Stop by keyboard return the focus to the box, on a phone", async () => {
      await using tab = await open(server.url, PHONE);
      const { page } = tab;
      const press = async (id) => {
        for (let tabs = 0; tabs < 6 && (await tab.focus()) !== id; tabs++) await page.keyboard.press("Tab");
        await page.keyboard.press("Enter");
      };
      await tab.ask("How does binary search work?");
      await page.keyboard.type("Now something endless");
      await press("send");
      await page.waitForSelector("[aria-busy=true] .speed:has-text('tok/s')");
      await tab.shot("phone");
      expect([await tab.focus(), await tab.overflows()]).toEqual(["text", false]);
      const below = () =>
        page.$eval("main", (main) => main.scrollHeight - main.scrollTop - main.clientHeight);
      await page.keyboard.insertText("A draft\nof\nmany\nlines");
      await until(async () => (await below()) < 2);
      await page.$eval("main", (main) => main.scrollBy(0, -100));
      await until(async () => (await below()) > 200);
      const logged = server.log().length;
      await press("stop");
      await until(() => server.log().includes(" 499 ", logged));
      await page.waitForSelector(".speed:has-text('Stopped')");
      expect([await tab.focus(), tab.faults]).toEqual(["text", []]);
    });

    test("the model, the system prompt, the effort and the sampling are sent, and kept", async () => {
      await using tab = await open(server.url, PHONE);
      const { page } = tab;
      await page.route("**/v1/models", (route) =>
        route.fulfill({ json: { data: [{ id: "a" }, { id: "b" }] } }),
      );
      await page.reload();
      await page.selectOption("#model", "b");
      await page.selectOption("#effort", "none");
      await page.click("#settings-button");
      for (const [name, value] of Object.entries({ system: "Be brief.", temperature: "0", top_p: "7" }))
        await page.fill(`[name=${name}]`, value);
      await page.keyboard.press("Enter");
      expect(await page.isVisible("#settings")).toBe(true);
      await page.fill("[name=top_p]", "0.5");
      await tab.shot("settings");
      await page.keyboard.press("Enter");
      await page.reload();
      await page.waitForSelector("#model");
      await tab.ask("Hello");
      expect(tab.requests[0]).toMatchObject({
        model: "b",
        reasoning_effort: "none",
        temperature: 0,
        top_p: 0.5,
      });
      expect([tab.sent(), tab.requests[0].top_k, await tab.texts(".answer")]).toEqual([
        ["Be brief.", "Hello"],
        undefined,
        ["Yes."],
      ]);
    });

    test("text files, however they were saved, and PDFs go as text, and other files are refused by name", async () => {
      await using tab = await open(server.url);
      const { page } = tab;
      const printer = await tab.context.newPage();
      await printer.setContent(
        "<p>The café opens at nine.</p><p style='break-before: page'>It shuts at five.</p>",
      );
      const pdf = await printer.pdf();
      await printer.setContent(`<img src="data:image/png;base64,${PNG.toString("base64")}">`);
      await page.setInputFiles("#files", [
        fileOf("a.txt", Buffer.from("\uFEFFnaïve\r\n\ttext", "utf16le")),
        fileOf("latin.txt", Buffer.from("naïve", "latin1")),
        fileOf("b.pdf", pdf),
        fileOf("scan.pdf", await printer.pdf()),
        fileOf("cut.pdf", pdf.subarray(0, 200)),
      ]);
      expect(await page.textContent("#notice p")).toMatch(
        /latin.txt is neither.*scan.pdf has no text.*cut.pdf cannot/,
      );
      await tab.ask("When?");
      expect(tab.sent()).toEqual([
        '<file name="a.txt">\nnaïve\n\ttext\n</file>\n\n<file name="b.pdf">\n[Page 1]\nThe café opens at nine.\n\n' +
          "[Page 2]\nIt shuts at five.\n</file>\n\nWhen?",
      ]);
      expect(tab.faults).toEqual([]);
    });

    test("images come from a file or the clipboard, and a refused message is given back", async () => {
      await using tab = await open(server.url, { colorScheme: "dark" });
      const { page } = tab;
      await page.setInputFiles("#files", fileOf("a.png", PNG, "image/png"));
      await page.$eval(
        "#text",
        (box, bytes) => {
          const clipboardData = new DataTransfer();
          clipboardData.items.add(new File([Uint8Array.from(bytes)], "b.png", { type: "image/png" }));
          box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        },
        [...PNG],
      );
      await tab.ask("What are these?");
      expect([await page.locator(".user img").count(), await tab.texts(".answer")]).toEqual([
        2,
        ["A gradient."],
      ]);
      await page.setInputFiles("#files", fileOf("c.png", PNG.subarray(0, 60), "image/png"));
      await tab.ask("And this?");
      await tab.shot("images");
      expect(await page.textContent("#notice")).toMatch(/image/i);
      expect([await page.inputValue("#text"), await page.locator("#tray img").count()]).toEqual([
        "And this?",
        1,
      ]);
    });
  });

  describe("refusals", () => {
    test("a dismissed dialog, a wrong key and the right one each show the true state", async () => {
      await using locked = counting({ apiKeys: ["sesame"], model: { vision: true } });
      await using tab = await open(locked.url);
      const { page } = tab;
      await page.press("#key", "Escape");
      await page.setInputFiles("#files", fileOf("a.png", PNG, "image/png"));
      await page.waitForSelector("#tray img");
      await tab.ask("Hello");
      for (const [key, outcome] of [
        ["wrong", "#key-note:has-text('refused')"],
        ["sesame", "#model"],
      ]) {
        await page.fill("#key", key);
        await page.press("#key", "Enter");
        await page.waitForSelector(outcome);
      }
      expect(await tab.texts("#key-note, #notice")).toEqual(["", ""]);
      await tab.settled(() => page.keyboard.press("Enter"));
      expect(await tab.texts(".user, .answer")).toEqual(["Hello", "Answer 1"]);
    });

    test("a full context is named, and the chat goes on without its start", async () => {
      await using scripted = counting({ model: { context: 500, realTemplate: false } });
      await using tab = await open(scripted.url);
      const [first, second] = ["1", "2"].map((digit) => digit.repeat(250));
      await tab.ask(first);
      await tab.ask(second);
      expect(await tab.page.textContent("#notice")).toStartWith(
        "This chat is longer than the model's context.",
      );
      await tab.settled(() => tab.page.click("#notice :text('oldest')"));
      await tab.ask("On");
      await tab.shot("full");
      expect([tab.sent(), await tab.texts(".skipped .user")]).toEqual([[second, "Answer 2", "On"], [first]]);
    });

    test("photos that fill the body limit are named, and the chat goes on without them", async () => {
      await using scripted = counting({ model: { vision: true }, limits: { bodyBytes: 5e6 } });
      await using tab = await open(scripted.url);
      const photo = fileOf("a.png", Buffer.concat([PNG, Buffer.alloc(3e6)]), "image/png");
      for (const text of ["One", "Two"]) {
        await tab.page.setInputFiles("#files", photo);
        await tab.ask(text);
      }
      expect(await tab.page.textContent("#notice")).toContain("more than the server takes in one request");
      await tab.settled(() => tab.page.click("#notice :text('earlier images')"));
      expect(tab.sent()[0]).toBe("[The image a.png is left out.]\n\nOne");
      expect(await tab.texts(".answer")).toEqual(["Answer 1", "Answer 2"]);
    });

    test("behind nginx with its default Host, the page loads and shows the remedy", async () => {
      const folder = temporaryDirectory();
      const spare = Bun.serve({ hostname: "127.0.0.1", port: 0, fetch: () => new Response() });
      const { port } = spare;
      await spare.stop();
      const paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(
        (name) => `${name}_temp_path ${name};`,
      );
      writeFileSync(
        join(folder, "nginx.conf"),
        `daemon off; master_process off; pid pid; events {} http { access_log off; ${paths.join(" ")}
          server { listen 127.0.0.1:${port}; location / { proxy_pass ${server.url}; } } }`,
      );
      const nginx = Bun.spawn([
        program("nginx", "Install nginx."),
        "-p",
        folder,
        "-e",
        "log",
        "-c",
        "nginx.conf",
      ]);
      using _ = { [Symbol.dispose]: () => nginx.kill() };
      const url = `http://127.0.0.1:${port}`;
      await until(() => fetch(url).catch(() => nginx.exitCode !== null));
      await using tab = await open(url);
      await tab.ask("Hello");
      expect(await tab.page.textContent("#notice")).toMatch(/127\.0\.0\.1.*pass --allow-origin/);
      expect(await tab.page.inputValue("#text")).toBe("Hello");
    });
  });

  onTrainedModel("with the trained model", (folder) => {
    test("a conversation by keyboard on a phone remembers, reads a PDF and uses the cache", async () => {
      const { MLXFAST } = await import("../cli/support.ts");
      const flags = ["--model", folder, "--port=0", "--backend=cpu", "--context=2048"];
      await using real = await launch([MLXFAST, "serve", ...flags], { HOME: temporaryDirectory() });
      await using tab = await open(real.url, PHONE);
      const { page } = tab;
      const say = async (text) => {
        await tab.settled(() => page.keyboard.type(`${text}\n`));
        return (await tab.texts(".answer")).at(-1);
      };
      for (const key of ["Tab", "Tab", "Enter", "Tab"]) await page.keyboard.press(key);
      await page.keyboard.type("0");
      await page.fill("[name=max_tokens]", "48");
      await page.keyboard.press("Enter");
      for (const key of ["Shift+Tab", "Shift+Tab"]) await page.keyboard.press(key);
      expect(await say("What is the capital of France?")).toContain("Paris");
      expect(await say("And of Italy?")).toContain("Rome");
      expect((await tab.texts(".speed"))[1]).toMatch(/\(\d+ cached\)/);
      const printer = await tab.context.newPage();
      await printer.setContent("Maria has a cat. The cat's name is Biscuit.");
      await page.setInputFiles("#files", fileOf("pets.pdf", await printer.pdf()));
      await printer.close();
      expect(await say("What is the name of Maria's cat?")).toContain("Biscuit");
      await page.click("#monitor-button");
      expect(await page.textContent("#monitor div:has-text('Device memory') dd")).toMatch(/^[1-9]\d+ MB/);
      await tab.shot("trained");
      expect([tab.requests[0].temperature, await tab.overflows(), tab.faults]).toEqual([0, false, []]);
    });
  });
});
