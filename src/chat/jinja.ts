// A chat template is a program from a downloaded file, and the library sets no limit on what it may do.

import { Environment, Interpreter, Template } from "@huggingface/jinja";

export const MAX_RENDER_MS = 10_000;
export const MAX_LIST_ITEMS = 1_000_000;
/** More than any text that the prompter lets through. */
export const MAX_TEXT_LENGTH = 2 ** 26;

const CLOCK = new Template("{{ strftime_now(format) }}");

/** What the library gives a template when it runs one itself. */
const GLOBALS = {
  true: true,
  false: false,
  none: null,
  True: true,
  False: false,
  None: null,
  range,
  strftime_now: (format: string) => CLOCK.render({ format }),
  raise_exception(message: string): never {
    throw new Error(message);
  },
};

export class BoundedTemplate {
  private readonly program: Template["parsed"];

  constructor(
    source: string,
    private readonly limitMs = MAX_RENDER_MS,
  ) {
    this.program = new Template(source).parsed;
  }

  render(variables: Record<string, unknown>): string {
    const scope = new Environment();
    for (const [name, value] of Object.entries({ ...GLOBALS, ...variables })) scope.set(name, value);
    return String(new BoundedInterpreter(scope, this.limitMs).run(this.program).value);
  }
}

class BoundedInterpreter extends Interpreter {
  private readonly began = performance.now();

  constructor(
    scope: Environment,
    private readonly limitMs: number,
  ) {
    super(scope);
  }

  override evaluate(...node: Parameters<Interpreter["evaluate"]>): ReturnType<Interpreter["evaluate"]> {
    if (performance.now() - this.began > this.limitMs) throw overLimit(`${this.limitMs / 1000} s`);
    const result = super.evaluate(...node);
    const { value } = result;
    if (Array.isArray(value)) checkItems(value.length);
    if (typeof value === "string" && value.length > MAX_TEXT_LENGTH)
      throw overLimit(`${MAX_TEXT_LENGTH} characters in one text`);
    return result;
  }
}

function range(first: number, last?: number, step = 1): number[] {
  const [start, stop] = last === undefined ? [0, first] : [first, last];
  if (step === 0) throw new Error("The step of a range is zero.");
  const length = Math.ceil((stop - start) / step);
  checkItems(length);
  return Array.from({ length }, (_, i) => start + i * step);
}

function checkItems(length: number): void {
  if (length > MAX_LIST_ITEMS) throw overLimit(`${MAX_LIST_ITEMS} items in one list`);
}

function overLimit(limit: string): Error {
  return new Error(`The chat template went over its limit of ${limit}.`);
}
