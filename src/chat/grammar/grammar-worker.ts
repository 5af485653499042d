// The entry of the threads that keep grammars off the main thread and the engine's. Each has one of two jobs,
// which its first message tells.

import type { MatcherMessage } from "./matchers.ts";
import { matcherServer } from "./matching.ts";
import { answerJob } from "./schema-jobs.ts";
import type { SchemaJob } from "./schema-threads.ts";

declare const self: Worker;

let server: ReturnType<typeof matcherServer>;

self.onmessage = async ({ data }: MessageEvent<SchemaJob | MatcherMessage>) => {
  if ("spec" in data) self.postMessage(await answerJob(data));
  else if ("spellings" in data) server = matcherServer(data);
  else (await server)(data);
};
