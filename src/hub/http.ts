// GET requests, with redirects that send credentials only to their own origin, and retries.
//
// ofetch's own retry and timeout end when the headers arrive, and its timeout is off beside a signal. A download
// fails in its body, so the watchdog and the retries here cover the headers and the body alike.

import { setTimeout as sleep } from "node:timers/promises";
import { ofetch } from "ofetch";
import { version } from "../../package.json";
import { environment } from "../util/environment.ts";
import { EngineError, messageOf } from "../util/errors.ts";
import type { DownloadSettings } from "./settings.ts";
import { diagnose } from "./unreachable.ts";

const MAX_REDIRECTS = 10;
const MAX_ATTEMPTS = 8;
/** For a server that has never answered, so that being offline is reported in seconds. */
const MAX_UNANSWERED_ATTEMPTS = 3;
const MAX_BACKOFF_SECONDS = 30;
const MAX_RETRY_AFTER_SECONDS = 600;

export const GATED = "The model is gated. Accept its terms on its page, and set HF_TOKEN.";

export type Say = (line: string) => void;

export interface Source {
  readonly url: string;
  /** Headers that go to the origin of `url`, and to no other. */
  readonly credentials?: Readonly<Record<string, string>>;
  /** Whether a request whose credentials get a 401 is made again without them. */
  readonly mayBePublic?: boolean;
  /** What to do about a 401 or 403. */
  readonly accessRemedy?: string;
  /** Stands for a secret `url` in messages. */
  readonly alias?: string;
}

interface FailureFacts {
  /** Whether the same request might succeed later. */
  readonly transient?: boolean;
  /** Whether no server answered. */
  readonly unanswered?: boolean;
  readonly retryAfterSeconds?: number;
}

/** A failure of the network or of a server, as opposed to one of this machine. */
export class TransferError extends EngineError {
  constructor(
    message: string,
    readonly facts: FailureFacts = {},
  ) {
    super("io_failure", message);
  }
}

export function bearer(token: string | undefined): Record<string, string> {
  const value = token?.trim();
  // Checked here, since the runtime's own complaint would quote it.
  if (value && !/^[!-~]+$/.test(value)) {
    throw new EngineError(
      "bad_argument",
      "The access token holds a space or an odd character. Copy it again.",
    );
  }
  return value ? { authorization: `Bearer ${value}` } : {};
}

export function below(base: Source, path: string): Source {
  return { ...base, url: `${base.url}/${path.split("/").map(encodeURIComponent).join("/")}` };
}

/** Another address, which keeps the credentials only on the same origin. */
export function movedTo(source: Source, url: string): Source {
  return new URL(url).origin === new URL(source.url).origin ? { ...source, url } : { url };
}

export function nameOf({ url, alias }: Source): string {
  const { origin, pathname } = new URL(url);
  return alias ?? origin + pathname;
}

function refusal(source: Source, { status, headers }: Response): TransferError {
  const answer = `${nameOf(source)} answered HTTP ${status}.`;
  if (headers.get("x-error-code") === "GatedRepo") return new TransferError(`${answer} ${GATED}`);
  if (status === 401 || status === 403) {
    return new TransferError(`${answer} ${source.accessRemedy ?? "Check that this network may reach it."}`);
  }
  if (status !== 408 && status !== 429 && status < 500) {
    return new TransferError(`${answer} Check the address and the revision.`);
  }
  // The hub gives the end of its rate limit's window in a header of its own.
  const reset = status === 429 ? /;\s*t\s*=\s*(\d+)/.exec(headers.get("ratelimit") ?? "")?.[1] : undefined;
  const after = headers.get("retry-after") ?? reset ?? "";
  const seconds = /^\d+$/.test(after) ? Number(after) : (Date.parse(after) - Date.now()) / 1000;
  if (seconds > MAX_RETRY_AFTER_SECONDS) {
    return new TransferError(`${answer} It asks for a pause of ${Math.ceil(seconds)} s. Try again then.`);
  }
  const retryAfterSeconds = seconds > 0 ? seconds : undefined;
  return new TransferError(`${answer} Try again later.`, { transient: true, retryAfterSeconds });
}

export interface Reply {
  readonly status: number;
  readonly headers: Headers;
  readonly body: AsyncIterable<Uint8Array>;
}

/**
 * One attempt. `consume` gets a successful reply, and the connection is dropped when it returns. Only a
 * transfer that can resume is dropped for being slow; any other must be silent.
 */
export async function get<T>(
  source: Source,
  { stallSeconds, minBytesPerSecond, offline }: DownloadSettings,
  consume: (reply: Reply) => Promise<T>,
  { range, signal }: { range?: string; signal?: AbortSignal } = {},
): Promise<T> {
  if (offline) {
    const message = `HF_HUB_OFFLINE is set, so ${nameOf(source)} was not requested. Unset it to download.`;
    throw new TransferError(message, { unanswered: true });
  }
  const connection = new AbortController();
  let [received, least] = [0, 1];
  const watchdog = setInterval(() => {
    if (received < least) connection.abort(new Error(`${received} bytes came in ${stallSeconds} s`));
    received = 0;
  }, 1000 * stallSeconds);

  let url = new URL(source.url);
  const lost = (cause: unknown, unanswered: boolean): TransferError => {
    const reason = connection.signal.reason ?? (cause as Error).cause ?? cause;
    const code = String((reason as { code?: string }).code ?? messageOf(reason));
    const detail = source.alias ? "" : ` (${code})`;
    if (!unanswered) {
      const message = `${nameOf(source)} broke off${detail}. Check the network and run this again.`;
      return new TransferError(message, { transient: true });
    }
    const { fault, remedy, transient } = diagnose(url, code, environment);
    // After a redirect, the host that a firewall must let through is not the one that was asked.
    const message = `${source.alias ?? url.origin} ${fault}${detail}. ${remedy}`;
    return new TransferError(message, { transient, unanswered });
  };
  async function* bodyOf(response: Response): AsyncGenerator<Uint8Array> {
    try {
      for await (const chunk of response.body ?? []) {
        received += chunk.length;
        yield chunk;
      }
    } catch (cause) {
      throw lost(cause, false);
    }
  }

  try {
    const home = url.origin;
    let { credentials } = source;
    for (let hop = 0; hop <= MAX_REDIRECTS; hop++) {
      const response = await ofetch
        .raw(url.href, {
          headers: {
            "user-agent": `mlxfast/${version}`,
            "accept-encoding": "identity",
            ...(range ? { range } : {}),
            ...(url.origin === home ? credentials : {}),
          },
          redirect: "manual",
          responseType: "stream",
          ignoreResponseError: true,
          retry: false,
          signal: AbortSignal.any(signal ? [connection.signal, signal] : [connection.signal]),
        })
        .catch((cause) => Promise.reject(lost(cause, true)));
      const { status, headers } = response;
      if (status === 206) least = Math.max(1, minBytesPerSecond * stallSeconds);
      if (response.ok) return await consume({ status, headers, body: bodyOf(response) });
      // The hub refuses an expired token even where it needs none.
      if (status === 401 && source.mayBePublic && url.origin === home && credentials?.authorization) {
        credentials = undefined;
        continue;
      }
      const location = headers.get("location");
      const next = status < 400 && location ? URL.parse(location, url.href) : null;
      if (!next) throw refusal(source, response);
      if (next.protocol !== "https:" && next.protocol !== url.protocol) {
        throw new TransferError(`${nameOf(source)} redirects to ${next.protocol}. Use another address.`);
      }
      url = next;
    }
    throw new TransferError(`${nameOf(source)} redirects over ${MAX_REDIRECTS} times. Use another address.`);
  } finally {
    clearInterval(watchdog);
    connection.abort();
  }
}

export interface RetryOptions {
  readonly settings: DownloadSettings;
  readonly say: Say;
  /** Grows as the work advances. An attempt that advanced it is not held against the limit. */
  progress?(): number;
  readonly signal?: AbortSignal;
}

export async function withRetries<T>(attempt: () => Promise<T>, options: RetryOptions): Promise<T> {
  const { settings, say, progress = () => 0, signal } = options;
  for (let failures = 1; ; failures++) {
    const before = progress();
    try {
      return await attempt();
    } catch (error) {
      if (!(error instanceof TransferError && error.facts.transient) || signal?.aborted) throw error;
      if (progress() > before) failures = 1;
      const { unanswered, retryAfterSeconds = 0 } = error.facts;
      if (failures >= (unanswered && before === 0 ? MAX_UNANSWERED_ATTEMPTS : MAX_ATTEMPTS)) throw error;
      const backoff = Math.min(settings.retrySeconds * 2 ** (failures - 1), MAX_BACKOFF_SECONDS);
      const seconds = Math.max(backoff, retryAfterSeconds);
      say(`${error.message.replace(/\. [^.]*\.$/, ".")} Trying again in ${seconds.toFixed(1)} s.`);
      await sleep(1000 * seconds, undefined, { signal });
    }
  }
}

/** A whole body that fits in memory. */
export function getBytes(
  source: Source,
  maxBytes: number,
  options: RetryOptions,
): Promise<{ content: Buffer; headers: Headers }> {
  const collect = async ({ body, headers }: Reply): Promise<{ content: Buffer; headers: Headers }> => {
    const chunks: Uint8Array[] = [];
    let bytes = 0;
    for await (const chunk of body) {
      bytes += chunk.length;
      if (bytes > maxBytes) {
        throw new TransferError(`${nameOf(source)} has more than ${maxBytes} bytes. Check the address.`);
      }
      chunks.push(chunk);
    }
    return { content: Buffer.concat(chunks), headers };
  };
  return withRetries(() => get(source, options.settings, collect), options);
}

/** Bytes `start` to `end` of a file. A server that ignores Range is read no further than that. */
export function getRange(source: Source, start: number, end: number, options: RetryOptions): Promise<Buffer> {
  const collect = async ({ status, body }: Reply): Promise<Buffer> => {
    const skipped = status === 206 ? 0 : start;
    const wanted = skipped + end - start;
    const chunks: Uint8Array[] = [];
    let bytes = 0;
    for await (const chunk of body) {
      chunks.push(chunk);
      bytes += chunk.length;
      if (bytes >= wanted) return Buffer.concat(chunks).subarray(skipped, wanted);
    }
    throw new TransferError(`${nameOf(source)} ended before byte ${end}. Try again.`, { transient: true });
  };
  // This cannot resume, so a slow connection is kept.
  const settings = { ...options.settings, minBytesPerSecond: 0 };
  return withRetries(() => get(source, settings, collect, { range: `bytes=${start}-${end - 1}` }), options);
}

/** The result from the first source that serves it. If none does, the error gives each one's failure. */
export async function fromFirst<T>(
  sources: readonly Source[],
  use: (source: Source) => Promise<T>,
): Promise<T> {
  const failures: string[] = [];
  for (const source of sources) {
    try {
      return await use(source);
    } catch (error) {
      if (!(error instanceof TransferError)) throw error;
      failures.push(error.message);
    }
  }
  throw new TransferError([...new Set(failures)].join("\n"));
}
