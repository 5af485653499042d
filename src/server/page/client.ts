// The page's calls to the server, which are those of any OpenAI client.

import { createParser } from "eventsource-parser";

const KEY = "mlxfast.v1.key";
/** nginx's default limit on a body, and the lowest that is common. */
const LARGE_BODY = 2 ** 20;

export interface Model {
  readonly id: string;
  readonly loaded?: boolean;
  readonly mlxfast?: {
    readonly device: string;
    readonly precision: string;
    readonly kvBits?: number;
    readonly drafter: string;
    readonly context: number;
    readonly synthetic: boolean;
    readonly vision: boolean;
  };
}

export interface Timings {
  readonly cache_n: number;
  readonly prompt_n: number;
  readonly prompt_per_second: number;
  readonly predicted_n: number;
  readonly predicted_per_second: number;
  readonly draft_n: number;
  readonly draft_n_accepted: number;
}

export interface Progress {
  readonly total: number;
  readonly cache: number;
  readonly processed: number;
  readonly time_ms: number;
}

export interface Chunk {
  readonly choices: readonly {
    readonly delta: { readonly content?: string; readonly reasoning_content?: string };
    readonly finish_reason: string | null;
  }[];
  readonly timings?: Timings;
  readonly prompt_progress?: Progress;
}

/** The server's answer to a request that it did not take. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
    readonly code?: string,
  ) {
    super(message);
  }
}

/** The key is kept for this tab only. */
export const apiKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key: string) => sessionStorage.setItem(KEY, key),
};

async function call(path: string, init: RequestInit = {}): Promise<Response> {
  const key = apiKey.get();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...init, headers }).catch((cause) => {
    throw new Error("The server cannot be reached. Is it still running?", { cause });
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(
    response.status,
    error?.message ?? `The server answered ${response.status}.`,
    error?.code,
  );
}

export async function fetchModels(): Promise<Model[]> {
  return (await (await call("v1/models")).json()).data;
}

/** Each series of /metrics by its name without the prefix, summed over its labels. */
export async function fetchMetrics(): Promise<Record<string, number>> {
  const metrics: Record<string, number> = {};
  const text = await (await call("metrics")).text();
  for (const [, name, value] of text.matchAll(/^mlxfast_(\w+)(?:\{.*\})? (\S+)$/gm))
    metrics[name] = (metrics[name] ?? 0) + Number(value);
  return metrics;
}

export async function* streamReply(request: object, signal: AbortSignal): AsyncGenerator<Chunk> {
  const body = JSON.stringify({ ...request, stream: true, timings_per_token: true, return_progress: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal }).catch(
    async (error) => {
      if (error instanceof Refusal || signal.aborted || body.length < LARGE_BODY) throw error;
      // A browser does not read a 413 that comes while it is still sending. So we ask whether the server is there.
      await fetchModels();
      throw new Refusal(413, "The server closed the connection while the request was being sent.");
    },
  );
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  const events: string[] = [];
  const parser = createParser({ onEvent: ({ data }) => events.push(data) });
  for (;;) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) throw new Error("The connection was lost before the reply was finished.");
    parser.feed(piece.value);
    for (const data of events.splice(0)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
