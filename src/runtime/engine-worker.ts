// The entry of the engine's thread. Calls into a native library block, so they are all made here.

import { type ReplyHost, runnerHost } from "../chat/host.ts";
import { Replier } from "../chat/replier.ts";
import type { Backend } from "../graph/backend.ts";
import { loadScheduler, openDevice } from "./loading.ts";
import { type Call, type EngineCalls, flatten, type Notice } from "./messages.ts";

declare const self: Worker;

const owned = new AsyncDisposableStack();
let backend: Backend;
let host: ReplyHost;

const send = (notice: Notice): void => self.postMessage(notice);

const calls: EngineCalls = {
  open(request) {
    const opened = openDevice(request);
    backend = owned.use(opened.backend);
    return opened.device;
  },
  loadModel(loading, vocabulary) {
    const replier = new Replier(loading.model, vocabulary);
    host = owned.use(runnerHost(loadScheduler(backend, loading, owned), replier));
    host.listen({ update: (updates) => send({ updates }), fail: (failure) => send({ failure }) });
  },
  start: (id, prepared) => host.start(id, prepared),
  cancel: (id) => host.cancel(id),
  load: () => host.load(),
  close: () => owned.disposeAsync(),
};

self.onmessage = async ({ data: { call, method, args } }: MessageEvent<Call>) => {
  try {
    send({ call, value: await Reflect.apply(calls[method], calls, args) });
  } catch (error) {
    send({ call, error: flatten(error) });
  }
};
