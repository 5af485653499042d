import { expect, test } from "bun:test";
import { withOptionNames } from "../../src/llm/option-names.ts";

test.each([
  ["Pass --context 4096, or lower --slots.", "Pass `context: 4096`, or lower `slots`."],
  ["pass --drafter lookup or --text-only", 'pass `drafter: "lookup"` or `textOnly: true`'],
  ["Give --model a folder", "Give `model` a folder"],
  ["/hub/models--a--model and --model/x, or --output", "/hub/models--a--model and --model/x, or --output"],
])("%s", (text, expected) => expect(withOptionNames(text)).toBe(expected));
