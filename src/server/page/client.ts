// The page's calls to the server, which are those of any OpenAI client.

const KEY = "mlxfast.v1.key";

export interface Message {
  readonly role: "user" | "assistant";
  readonly content: string | readonly object[];
  readonly reasoning_content?: string;
}

export interface Model {
  readonly name: string;
  readonly device: string;
  readonly precision: string;
  readonly kvBits?: number;
  readonly drafter: string;
  readonly context: number;
  readonly synthetic: boolean;
  readonly vision: boolean;
}

export interface Timings {
  readonly cache_n: number;
  readonly prompt_n: number;
  readonly predicted_n: number;
  readonly predicted_per_second: number;
  readonly draft_n: number;
  readonly draft_n_accepted: number;
}

export interface Chunk {
  readonly choices: readonly {
    readonly delta: { readonly content?: string; readonly reasoning_content?: string };
    readonly finish_reason: string | null;
  }[];
  /** Until the last chunk, only `predicted_n`. */
  readonly timings: Timings;
}

/** The server's answer to a request that it did not take. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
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
  const body = await response.json().catch(() => undefined);
  throw new Refusal(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function fetchModel(): Promise<Model> {
  return (await (await call("v1/models")).json()).data[0].mlxfast;
}

export async function* streamReply(
  messages: readonly Message[],
  effort: string,
  signal: AbortSignal,
): AsyncGenerator<Chunk> {
  const body = JSON.stringify({
    messages,
    stream: true,
    timings_per_token: true,
    reasoning_effort: effort || undefined,
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) throw new Error("The connection was lost before the reply was finished.");
    const frames = (pending + piece.value).split("\n\n");
    pending = frames.pop() ?? "";
    for (const frame of frames.filter((text) => text.startsWith("data: "))) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
