import type { Engine } from "../../engine.ts";
import { savedBytes } from "../../memory/state.ts";
import type { Sequence } from "../../sequence.ts";
import type { History } from "../prefixes.ts";
import { CacheFolder } from "./folder.ts";
import { type DiskLayout, PrefixFiles } from "./pieces.ts";
import { Restore } from "./restore.ts";
import type { DiskLimits } from "./transaction.ts";
import { LEAST_GAIN, WriteQueue } from "./write-queue.ts";
import { DiskWriter } from "./writer.ts";

export interface DiskCacheOptions extends DiskLimits {
  /** All that changes the numbers and that the engine cannot tell: the weights, the device and the build. */
  readonly identity: string;
  /** Hears once of each reason why something was not written. */
  warn(message: string): void;
}

/** The prefix cache's second tier, which outlasts the process. It serves one engine core. */
export class DiskCache implements AsyncDisposable {
  readonly writes: WriteQueue;
  private readonly folder: CacheFolder;
  private readonly layout: DiskLayout;

  constructor(
    private readonly engine: Engine,
    { identity, warn, ...limits }: DiskCacheOptions,
  ) {
    const { model, kv, config, backend } = engine;
    this.folder = new CacheFolder(limits.folder);
    this.layout = {
      identity: JSON.stringify([
        identity,
        config,
        kv.bits,
        model.declared.paged,
        model.declared.saved,
        backend.settling.chunk,
      ]),
      blockBytes: kv.bytesPerBlock,
      stateBytes: savedBytes(model.declared),
    };
    this.writes = new WriteQueue(engine, this.layout, this.folder, new DiskWriter(limits), warn);
  }

  /** The way to take a sequence well beyond its present length, and to `most` tokens at most, if there is one. */
  restoreFor(history: History, most: number, sequence: Sequence): Restore | undefined {
    const least = sequence.length + LEAST_GAIN;
    if (least > most) return undefined;
    const files = new PrefixFiles(this.layout, history);
    const stored = files.longest(this.folder.names(files.scope), least, most);
    return stored && new Restore(this.engine, this.folder, files.scope, stored, sequence);
  }

  /** Finishes the queued writes, so the engine must still be open. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.writes[Symbol.asyncDispose]();
  }
}
