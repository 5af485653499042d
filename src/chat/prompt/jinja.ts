// A chat template is a program from a downloaded file, and the library sets no limit on what it may do. It runs under
// the runtime's watchdog, which can end it as a Worker could be ended, but costs no thread and no copies.

import { createContext, Script } from "node:vm";
import { Template } from "@huggingface/jinja";

export const MAX_SOURCE_LENGTH = 1_000_000;
/** More than any text that the prompter lets through. */
export const MAX_OUTPUT_LENGTH = 2 ** 26;
/** A render gets this long, and as long again for each million characters that it is given. */
export const RENDER_MS = 1000;

const RUN = new Script("run()");
const scope = createContext({ run: undefined });

export class OverLimit extends Error {
  constructor(limit: string) {
    super(`The chat template went over its limit of ${limit}.`);
  }
}

export class BoundedTemplate {
  private readonly template: Template;

  constructor(
    source: string,
    private readonly ms = RENDER_MS,
  ) {
    if (source.length > MAX_SOURCE_LENGTH) throw new OverLimit(`${MAX_SOURCE_LENGTH} characters of source`);
    this.template = this.within(source.length, () => new Template(source));
  }

  render(variables: Record<string, unknown>): string {
    const text = this.within(JSON.stringify(variables).length, () => this.template.render(variables));
    if (text.length > MAX_OUTPUT_LENGTH) throw new OverLimit(`${MAX_OUTPUT_LENGTH} characters of output`);
    return text;
  }

  /** The watchdog counts time on the clock, so a run that a busy or sleeping machine held up starts again. */
  private within<T>(inputLength: number, run: () => T): T {
    const timeout = Math.round(this.ms * (1 + inputLength / 1e6));
    const before = process.threadCpuUsage();
    for (;;) {
      scope.run = run;
      try {
        return RUN.runInContext(scope, { timeout });
      } catch (error) {
        if (Object(error).code !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
        const { user, system } = process.threadCpuUsage(before);
        if ((user + system) / 1000 > timeout / 2) throw new OverLimit(`${timeout} ms`);
      } finally {
        scope.run = undefined;
      }
    }
  }
}
