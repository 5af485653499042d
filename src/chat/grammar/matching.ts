// A matching thread's side of matchers.ts.

import { messageOf } from "../../util/errors.ts";
import { byteOf } from "../../weights/byte-level.ts";
import { SET_PROBE } from "./lark.ts";
import { Llguidance, wasmModule, workedMs } from "./llguidance.ts";
import { type Question, SHARED, STATUS, type VocabularyMessage } from "./matchers.ts";
import { SetGuard } from "./sets.ts";
import { unusable } from "./unusable.ts";

type Entry = NonNullable<Question["open"]> & {
  /** The instance that holds `matcher`. */
  readonly engine: Llguidance;
  matcher?: number;
  sets?: SetGuard;
  released?: boolean;
  error?: unknown;
};

export async function matcherServer({
  spellings,
  stopTokens,
}: VocabularyMessage): Promise<(question: Question) => void> {
  const module = await wasmModule();
  const newEngine = (): Llguidance => new Llguidance(module, bytesOf(spellings));
  const entries = new Map<number, Entry>();
  let current = newEngine();

  function advance(entry: Entry, { from, taken = [] }: Question): number {
    const { engine } = entry;
    entry.matcher ??= engine.open(entry.lark);
    const { matcher } = entry;
    const consume = (tokens: readonly number[]): void => {
      for (const token of entry.released ? [] : tokens) {
        entry.sets?.take(token);
        engine.consume(matcher, [token]);
      }
    };
    if (from !== undefined) {
      engine.reset(matcher);
      if (entry.lark.includes(SET_PROBE)) entry.sets = new SetGuard(engine, matcher);
      const begun = engine.tokenize(Buffer.from(from));
      // A call whose opening token has already left the grammar is left to validation.
      entry.released = entry.releases && engine.validate(matcher, begun) < begun.length;
      consume(begun);
    }
    consume(taken);
    entry.released ||= entry.releases && engine.isComplete(matcher);
    return matcher;
  }

  function answer({ engine, shared, sets, released }: Entry, matcher: number, token: number): number {
    if (released) return STATUS.released;
    if (
      token >= 0 &&
      !sets?.bars(token) &&
      engine.validate(matcher, [stopTokens.includes(token) ? engine.end : token]) === 1
    )
      return STATUS.allowed;
    const mask = shared.subarray(SHARED.data);
    mask.set(engine.mask(matcher));
    sets?.narrow(mask);
    const ends = (mask[engine.end >> 5] >>> engine.end) & 1;
    mask[engine.end >> 5] &= ~(1 << engine.end);
    for (const stop of stopTokens) mask[stop >> 5] |= ends << stop;
    if (mask.every((word) => word === 0))
      throw unusable("No token can go on from what the model has written.");
    return STATUS.mask;
  }

  return (question) => {
    const { id, open, ask, close } = question;
    if (current.broken) current = newEngine();
    if (open) entries.set(id, { ...open, engine: current });
    const entry = entries.get(id) as Entry;
    if (close) {
      entries.delete(id);
      if (entry?.matcher && entry.engine === current) current.free(entry.matcher);
      return;
    }
    const start = workedMs();
    let status: number = STATUS.lost;
    try {
      if (entry.error) throw entry.error;
      if (entry.engine === current) {
        const matcher = advance(entry, question);
        if (ask) status = answer(entry, matcher, ask.token);
      }
    } catch (error) {
      entry.error = error;
      status = STATUS.failed;
      Buffer.from(entry.shared.buffer, 4 * SHARED.data)
        .fill(0)
        .write(messageOf(error), 0, 1000);
    }
    if (!ask) return;
    entry.shared[SHARED.status] = status;
    entry.shared[SHARED.microseconds] = 1000 * (workedMs() - start);
    Atomics.store(entry.shared, SHARED.serial, ask.serial);
    Atomics.notify(entry.shared, SHARED.serial);
  };
}

export function bytesOf(spellings: string): Uint8Array[] {
  const bytes = new Uint8Array(spellings.length);
  const tokens: Uint8Array[] = [];
  for (let at = 0, start = 0; at <= spellings.length; at++) {
    if (at < spellings.length && spellings[at] !== "\n") bytes[at] = byteOf(spellings, at);
    else {
      tokens.push(bytes.subarray(start, at));
      start = at + 1;
    }
  }
  return tokens;
}
