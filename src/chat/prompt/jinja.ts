// A chat template is a program from a downloaded file, and @huggingface/jinja sets no limit on what it may do.
//
// The runtime's watchdog bounds its time: that can end it as a Worker could, but costs no thread and no copies. A limit on
// the output would not bound its memory, since a loop that doubles a string holds gigabytes before it writes anything, and a
// Worker shares the process's memory. So jinja-interpreter.ts counts values against a budget, through the public `evaluate`.

import { createContext, Script } from "node:vm";
import { OverLimit } from "./jinja-budget.ts";
import { parseProgram, runProgram } from "./jinja-interpreter.ts";

export const MAX_SOURCE_LENGTH = 1_000_000;
/** A render gets this long, and as long again for each million characters that it is given. */
export const RENDER_MS = 1000;

const RUN = new Script("run()");
const scope = createContext({ run: undefined });

export class BoundedTemplate {
  private readonly program: ReturnType<typeof parseProgram>;

  constructor(
    source: string,
    private readonly ms = RENDER_MS,
  ) {
    if (source.length > MAX_SOURCE_LENGTH) throw new OverLimit(`${MAX_SOURCE_LENGTH} characters of source`);
    this.program = this.within(source.length, () => parseProgram(source));
  }

  render(variables: Record<string, unknown>): string {
    return this.within(JSON.stringify(variables).length, () => runProgram(this.program, variables));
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
