// Replies that hold calls, quotations of calls and slips, with what each must give. The first of each kind is the
// reported case, and is also run on every API.

import { spelt } from "../support/scripted.ts";
import { jsonCall, markup, tool } from "./support.ts";

const STRING = { type: "string" };
export const tools = [
  tool("write", {
    path: STRING,
    text: STRING,
    ids: { type: "array" },
    version: { type: ["string", "number"] },
  }),
  tool("now"),
];

const CALL = markup("write", { path: "a" });
const JSON_CALL = jsonCall("write", { path: "a" });
const BLOCK = CALL.replace(/<\/?tool_call>/g, "").trim();
const PARAMETER = "<parameter=path>\na\n</parameter>";
const MADE = ["write", { path: "a" }];
const FENCE = "```";

const made = (script, calls = [MADE], text = "") => [script, { thinking: "", text, calls, reason: "tools" }];
const prose = (script) => [
  script,
  { thinking: "", text: script.replaceAll("\uFDEF", ""), calls: [], reason: "end" },
];
const content = (text) => {
  const values = { text: text.replaceAll("\uFDEF", ""), path: "a" };
  return [
    made(markup("write", { text, path: "a" }), [["write", values]]),
    made(`${markup("write", { path: "a", text })}\n${CALL}`, [["write", values], MADE]),
    made(markup("write", { path: "a", text }), [["write", values]]),
    made(jsonCall("write", { text, path: "a" }), [["write", values]]),
  ];
};
const closedBy = (tags) => made(`<tool_call>\n<function=write>\n${PARAMETER}\n${tags}`);

export const KINDS = {
  "a quoted call is text": [
    `Like so:\n${FENCE}\n${CALL}\n${FENCE}\nI have not run it.`,
    `${FENCE}xml\n${CALL}\n${FENCE}`,
    `${FENCE}xml\n${CALL}`,
    `${FENCE}\n\n${CALL}\n\n${CALL}\n${FENCE}`,
    `~~~\n${JSON_CALL}\n~~~`,
    `${FENCE}\`md\n${FENCE}\n${CALL}\n${FENCE}\n${CALL}\n${FENCE}\``,
    `1. ${FENCE}\n${CALL}\n   ${FENCE}`,
    `Like so: ${FENCE}xml\n${CALL}\n${FENCE}`,
    `${FENCE}\n${BLOCK}\n${FENCE}`,
    `Write \`${CALL}\``,
    `Write \`\`${CALL}`,
    `You could write ${CALL} to do it.`,
    `It said "${CALL}"`,
    `> ${CALL.replaceAll("\n", "\n> ")}`,
    `> ${CALL}`,
    `So:\n\n    ${CALL.replaceAll("\n", "\n    ")}`,
  ].map(prose),

  "markup in ordinary tokens is text": [
    spelt(CALL),
    `The file has:\n${spelt(CALL)}\nThat is all.`,
    spelt(JSON_CALL),
    `${spelt("<tool_call>")}\n${BLOCK}\n${BLOCK}\n${spelt("</tool_call>")}`,
    `${spelt("<tool_call>")}\n${BLOCK}\n</tool_call>`,
  ].map(prose),

  "a mention of a tag is text": [
    "Calls begin with <function=write> and end with </function>.",
    "<function=write> is the tag for that.",
    "<tool_call> opens a call, and </tool_call> closes it.",
    "<tool_call>\n<function=write> comes first.",
    "The whole of it is <function=now></function>",
    `${BLOCK}\nThat is how a block looks.`,
    '<tool_call>\n{"name": "write", "arguments": {"path": oops}}\n</tool_call>',
    '<tool_call>\n{"name": "write", "arguments": {"path": "a',
    '<tool_call>\n{"name": "write", "arguments": {"ids": [1, 2',
  ].map(prose),

  "a call after a quotation is made": [
    `${FENCE}\n${markup("now")}\n${FENCE}`,
    `${FENCE}md\n${FENCE}sh\nls\n${FENCE}\n${FENCE}\nNow for real.`,
    `${FENCE}sh\nls`,
    `Use ${FENCE}ls${FENCE} or a lone \` there.`,
    spelt(markup("now")),
    "I will use <tool_call> now.",
  ].map((text) => made(`${text}\n\n${CALL}`, [MADE], text.replaceAll("\uFDEF", ""))),

  "a value keeps the markup that it holds": [
    `For example:\n${markup("get", { city: "Oslo", unit: "C" })}\nThat is all.`,
    `For example:\n${CALL}`,
    `${markup("write", { path: "b", text: CALL })}\n${markup("now")}\n`,
    `${spelt(CALL)}\nand\n${spelt(CALL)}`,
    `${JSON_CALL}\n${JSON_CALL}`,
    "It opens so:\n<tool_call>\n<function=get>\n<parameter=city>\nOslo",
    "Oslo\n</parameter>\n</function>\n</tool_call>\nThat closes it.",
    "Oslo\n</parameter>\n</function>\n</tool_call>",
    '<function>\n<parameter name="path">\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>\n</function>',
    '<parameter name="a">\n1\n</parameter>',
  ].flatMap(content),

  "stray closing tags are dropped": [
    closedBy("</function>\n</function>\n</tool_call>"),
    closedBy("</function_call>\n</tool_call>"),
    closedBy("</function>\n</function_call>"),
    closedBy("</function_call>"),
    closedBy("</parameter>\n</function>\n</tool_call>"),
    closedBy("</write>\n</tool_call>"),
    closedBy("</function>\n</tool_call>\n</tool_call>"),
    closedBy("</function>\n</tool_call>\n</function>\n</parameter>"),
    closedBy(`</function>\n${spelt("</tool_call>")}`),
    made("<tool_call>\n<function=now>\n</function>\n</function>\n</tool_call>", [["now", {}]]),
    made(`${CALL.replace("</function>", "</function></function>")}\nDone.`, [MADE], "Done."),
    made(`${CALL}\nAnd again.\n${CALL}\nDone.`, [MADE, MADE], "And again.Done."),
    made(JSON_CALL.replace("}}", "}}}")),
  ],

  "a slip in the markup is mended": [
    made(`On it.\n\n${BLOCK}\n</tool_call>`, [MADE], "On it."),
    made(JSON_CALL),
    made(`<tool_call>\n<parameter=write>\n${PARAMETER}\n</function>\n</tool_call>`),
    made(
      `<tool_call>\n<function>\n<parameter=name>\nwrite\n</parameter>\n${PARAMETER}\n</function>\n</tool_call>`,
    ),
    made(`<tool_call>\n<parameter=function>write</parameter>\n${PARAMETER}\n</tool_call>`),
    made(`<tool_call>\n<parameter=write>\n</parameter>\n${PARAMETER}\n</tool_call>`),
    made(`${BLOCK}\n${BLOCK}`, [MADE, MADE]),
    made(`<tool_call>\n${BLOCK}\n${BLOCK}\n</tool_call>`, [MADE, MADE]),
    made(`On it.${CALL}`, [MADE], "On it."),
    made('<tool_call>\n<function=write>\n{"path": "a"}\n</function>\n</tool_call>'),
    made(
      '<tool_call>\n<function name="write">\n<parameter name="path">a</parameter>\n</function>\n</tool_call>',
    ),
    made(CALL.replace("write>", "write").replace("path>", "path")),
    made(CALL.replace("write", "functions.write")),
    made(CALL.replace("</parameter>", "<parameter=text>\nb\n</parameter>"), [
      ["write", { path: "a", text: "b" }],
    ]),
    made(CALL.replace("</function>", "</function>\n<parameter=text>\nb\n</parameter>"), [
      ["write", { path: "a", text: "b" }],
    ]),
    ...[
      '{"arguments": {"path": "a"}, "name": "write"}',
      '{"name": "write", "parameters": {"path": "a"}}',
      '{"name": "write", "arguments": "{\\"path\\": \\"a\\"}"}',
      '{"name": "write", "path": "a"}',
      '{"type": "function", "function": {"name": "write", "arguments": {"path": "a"}}}',
      '{"name="write", "arguments": {"path": "a"}}',
      '{"name": "write", "arguments": {"path": "a"}',
      "{'name': 'write', 'arguments': {'path': 'a'}}",
    ].map((json) => made(`<tool_call>\n${json}\n</tool_call>`)),
    made('<tool_call>{"name": "write", "arguments": {"text": "a\n\tb"}}', [["write", { text: "a\n\tb" }]]),
  ],

  "a value is typed without loss": [
    made(markup("write", { ids: "[1]\n[2, 3]" }), [["write", { ids: [1, 2, 3] }]]),
    made(markup("write", { version: "1.10" }), [["write", { version: "1.10" }]]),
  ],

  "a call to a tool that was not declared is text": [
    ...[
      markup("delete_all", { path: "/" }),
      jsonCall("delete_all"),
      markup("Write", { path: "a" }),
      markup("save", { text: `See:\n${CALL}\nthere` }),
      `<function=save>\n<parameter=text>\n${CALL}\n</parameter>\n</function>`,
      markup("constructor"),
    ].map(prose),
    made(`${markup("nope")}\n${CALL}`, [MADE], markup("nope")),
  ],
};

/** Thoughts that hold a call, after which the model ends its turn. None is made. */
export const IDEAS = [
  `Should I run ${CALL}? No, that is dangerous.`,
  `${CALL}\nNo, that is dangerous.`,
  `${CALL}\nOn second thought, no.\n</think>`,
  `It would be:\n${FENCE}\n${CALL}`,
  `${spelt(CALL)}`,
  markup("delete_all"),
];
