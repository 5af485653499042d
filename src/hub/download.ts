// Fetches pinned files over a few connections. A file gets its name only after its hash is checked.

import { basename, dirname } from "node:path";
import { EngineError } from "../util/errors.ts";
import { asWriteFailure, formatBytes, systemCode } from "../util/files.ts";
import type { Meter } from "../util/meter.ts";
import { fromFirst, get, nameOf, type Reply, type Source, TransferError, withRetries } from "./http.ts";
import { type Gap, PartialFile } from "./partial-file.ts";
import { hashFile, type PinnedFile } from "./pins.ts";
import type { DownloadSettings } from "./settings.ts";

/** One damaged copy may be bad luck. A second means that the source differs from the pin. */
const COPIES = 2;
const LARGE_FILE_BYTES = 1e9;

export interface Download {
  readonly file: PinnedFile;
  /** In order of preference. */
  readonly sources: readonly Source[];
  readonly destination: string;
  /** Runs once the destination is in place. */
  done(): void;
}

/** Runs `work` on each item, `width` at a time. After a failure it starts no more, and waits for the rest. */
async function inParallel<T>(
  items: readonly T[],
  width: number,
  work: (item: T, signal: AbortSignal) => Promise<void>,
  outer?: AbortSignal,
): Promise<void> {
  const stop = new AbortController();
  const signal = AbortSignal.any(outer ? [stop.signal, outer] : [stop.signal]);
  const queue = [...items];
  const lane = async (): Promise<void> => {
    while (queue.length > 0 && !signal.aborted) await work(queue.shift() as T, signal);
  };
  await Promise.all(Array.from({ length: width }, () => lane().catch((error) => stop.abort(error))));
  signal.throwIfAborted();
}

/** Where in the file a reply's body starts. */
function startOf({ status, headers }: Reply, gap: Gap, source: Source, bytes: number): number {
  const range = /^bytes (\d+)-\d+\/(\d+|\*)$/.exec(headers.get("content-range") ?? "");
  const encoded = headers.has("content-encoding");
  const size = status === 206 ? range?.[2] : encoded ? undefined : headers.get("content-length");
  if (size && size !== "*" && Number(size) !== bytes) {
    throw new TransferError(
      `${nameOf(source)} has ${size} bytes, but its pin says ${bytes}. Check the address and the revision.`,
    );
  }
  if (status !== 206) return 0;
  if (range && Number(range[1]) <= gap.start) return Number(range[1]);
  throw new TransferError(`${nameOf(source)} sent another range than was asked for. Use another address.`);
}

class Downloader {
  private open = 0;
  private readonly servesRanges = new Set<Source>();
  private readonly waiting: (() => void)[] = [];

  constructor(
    private readonly settings: DownloadSettings,
    private readonly meter: Meter,
  ) {}

  async fetchFile({ file, sources, destination, done }: Download, signal: AbortSignal): Promise<void> {
    try {
      using partial = new PartialFile(destination, file);
      await fromFirst(sources, (source) => this.fetchCopy(partial, file, source, signal));
      partial.finish();
      done();
    } catch (cause) {
      if (!["ENOSPC", "EDQUOT"].includes(systemCode(cause) ?? "")) throw asWriteFailure(destination, cause);
      throw new EngineError(
        "io_failure",
        `The disk filled up while ${file.path} (${formatBytes(file.bytes)}) was being written to ` +
          `${dirname(destination)}. Free some space and run this again, which resumes the download.`,
        { cause },
      );
    }
  }

  private async fetchCopy(
    partial: PartialFile,
    file: PinnedFile,
    source: Source,
    signal: AbortSignal,
  ): Promise<void> {
    for (let copy = 1; ; copy++) {
      const fill = (piece: number, stop: AbortSignal): Promise<void> =>
        this.fillPiece(partial, piece, source, stop);
      // Requests go one at a time until Range is seen to work: a server that ignores it sends every piece.
      for (const piece of partial.missing()) {
        if (this.servesRanges.has(source)) break;
        await fill(piece, signal);
      }
      await inParallel(partial.missing(), this.settings.jobs, fill, signal);

      if (file.bytes >= LARGE_FILE_BYTES) this.meter.say(`Checking the sha256 of ${basename(file.path)}`);
      const digest = await hashFile(partial.path, file.bytes);
      if (digest === file.sha256) return;
      this.meter.advance(-partial.stored);
      partial.clear();
      const fault = `${nameOf(source)} gave the sha256 ${digest}, but the pin says ${file.sha256}.`;
      if (copy === COPIES) {
        throw new TransferError(`${fault} It was discarded. Check the revision, or use another address.`);
      }
      this.meter.say(`${fault} Fetching it again.`);
    }
  }

  private fillPiece(partial: PartialFile, piece: number, source: Source, signal: AbortSignal): Promise<void> {
    const { settings, meter } = this;
    const { bytes } = partial.pin;
    const store = async (reply: Reply, gap: Gap): Promise<void> => {
      let position = startOf(reply, gap, source, bytes);
      if (reply.status === 206) this.servesRanges.add(source);
      for await (const chunk of reply.body) {
        if (position + chunk.length > bytes) {
          throw new TransferError(
            `${nameOf(source)} has more than its pinned ${bytes} bytes. Check the address.`,
          );
        }
        const before = partial.stored;
        partial.write(position, chunk);
        position += chunk.length;
        meter.advance(partial.stored - before);
      }
      if (position >= gap.end) return;
      const message = `${nameOf(source)} ended at byte ${position} of ${bytes}. Run this again to resume.`;
      throw new TransferError(message, { transient: true });
    };
    const attempt = (): Promise<void> =>
      this.withConnection(async () => {
        const gap = partial.gap(piece);
        if (!gap) return;
        const range = `bytes=${gap.start}-${gap.end - 1}`;
        await get(source, settings, (reply) => store(reply, gap), { range, signal });
      });
    return withRetries(attempt, {
      settings,
      signal,
      say: (line) => meter.say(line),
      progress: () => partial.stored,
    });
  }

  private async withConnection(use: () => Promise<void>): Promise<void> {
    while (this.open >= this.settings.jobs) await new Promise<void>((wake) => this.waiting.push(wake));
    this.open++;
    try {
      await use();
    } finally {
      this.open--;
      this.waiting.shift()?.();
    }
  }
}

/** The caller holds a lock on the destinations. Whatever arrived before a failure is kept for the next run. */
export async function downloadAll(
  downloads: readonly Download[],
  settings: DownloadSettings,
  meter: Meter,
): Promise<void> {
  const downloader = new Downloader(settings, meter);
  // Files with equal content share a partial file, so they take turns.
  const turns = [...Map.groupBy(downloads, ({ file }) => file.sha256).values()];
  await inParallel(turns, settings.jobs, async (twins, signal) => {
    for (const download of twins) await downloader.fetchFile(download, signal);
  });
}
