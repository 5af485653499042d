// Compiling a schema and validating an answer take as long as the caller's schema makes them. So each job has a
// thread to itself, which can be ended. Threads start on demand, and leave when they have been idle for a while.

import { LRUCache } from "lru-cache";
import { refuseRequest } from "../../util/errors.ts";
import { grammarWorker } from "./entry.ts";
import type { AnswerSpec, CallSpec } from "./specs.ts";
import { unusable } from "./unusable.ts";

export interface Grammar {
  readonly lark: string;
  /** The processor time that llguidance takes to open it. */
  readonly compileMs: number;
}

export type SchemaJob =
  { readonly spec: AnswerSpec | CallSpec } | { readonly spec: AnswerSpec; readonly text: string };
export type SchemaResult = { readonly value?: unknown; readonly refusal?: string };

export const LONGEST_JOB_MS = 20_000;
const MOST_THREADS = 4;
const IDLE_MS = 60_000;

const grammars = new LRUCache<string, Grammar, SchemaJob>({
  maxSize: 16e6,
  sizeCalculation: ({ lark }, key) => 200 + 2 * (key.length + lark.length),
  fetchMethod: (_key, _stale, { context }) => run(context) as Promise<Grammar>,
  ignoreFetchAbort: true,
});
const idle: { readonly worker: Worker; readonly timer: Timer }[] = [];
const waiting: (() => void)[] = [];
let busy = 0;

/** Rejects with `bad_request` if no reply can be held to `spec`. */
export function compileGrammar(spec: AnswerSpec | CallSpec, cacheSalt?: string): Promise<Grammar> {
  return grammars.forceFetch(JSON.stringify([cacheSalt, spec]), { context: { spec } });
}

/** The part of the schema that `text` breaks, if any. */
export function faultIn(text: string, spec: AnswerSpec): Promise<string | undefined> {
  return run({ spec, text }) as Promise<string | undefined>;
}

async function run(job: SchemaJob): Promise<unknown> {
  while (busy >= MOST_THREADS) await new Promise<void>((resolve) => waiting.push(resolve));
  busy++;
  const rested = idle.pop();
  clearTimeout(rested?.timer);
  const worker = rested?.worker ?? grammarWorker();
  const { promise, resolve, reject } = Promise.withResolvers<SchemaResult>();
  const limit = setTimeout(
    () => reject(unusable(`It takes over ${LONGEST_JOB_MS / 1000} s.`)),
    LONGEST_JOB_MS,
  );
  worker.onmessage = ({ data }) => resolve(data);
  worker.onerror = ({ message }) => reject(new Error(`A grammar's thread stopped: ${message}`));
  worker.postMessage(job);
  let result: SchemaResult | undefined;
  try {
    result = await promise;
    return result.refusal === undefined ? result.value : refuseRequest(result.refusal);
  } finally {
    clearTimeout(limit);
    if (result) rest(worker);
    else worker.terminate();
    busy--;
    waiting.shift()?.();
  }
}

function rest(worker: Worker): void {
  worker.unref();
  const leave = (): void => {
    idle.splice(
      idle.findIndex((each) => each.worker === worker),
      1,
    );
    worker.terminate();
  };
  idle.push({ worker, timer: setTimeout(leave, IDLE_MS).unref() });
}
