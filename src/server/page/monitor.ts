// A live view of the engine: this chat's latest reply, and the server's own gauges.

import { fetchMetrics, Refusal, type Timings } from "./client.ts";
import { byId, count, element, patch } from "./dom.ts";
import { chosenModel } from "./settings.ts";

const POLL_MS = 1000;

type Row = readonly [name: string, value: string];

const share = (part: number, whole: number): string =>
  whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–";
const size = (bytes: number): string =>
  bytes < 1e9 ? `${(bytes / 1e6).toFixed(0)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;

function replyRows(timings: Timings | undefined): Row[] {
  if (!timings) return [];
  const prompt = timings.cache_n + timings.prompt_n;
  const context = chosenModel()?.mlxfast?.context;
  return [
    ["Decode", `${timings.predicted_per_second.toFixed(1)} tok/s`],
    ["Prefill", `${count(Math.round(timings.prompt_per_second))} tok/s`],
    ["Drafts accepted", share(timings.draft_n_accepted, timings.draft_n)],
    ["Prompt cached", share(timings.cache_n, prompt)],
    ["Context", count(prompt + timings.predicted_n) + (context ? ` of ${count(context)}` : "")],
  ];
}

async function serverRows(): Promise<Row[]> {
  try {
    const metrics = await fetchMetrics();
    return [
      ["Running, queued", `${metrics.replies_running}, ${metrics.replies_queued}`],
      ["KV cache", `${count(metrics.kv_tokens)} tokens`],
      ["Prefix cache", size(metrics.prefix_cache_bytes)],
      ["Device memory", size(metrics.device_bytes)],
    ];
  } catch (error) {
    const locked = error instanceof Refusal && error.status === 401;
    return [["Server", locked ? "Its figures need its first API key." : (error as Error).message]];
  }
}

/** It asks the server only while it is open and in sight. */
export function startMonitor(latest: () => Timings | undefined): void {
  const [panel, toggle] = [byId("monitor"), byId("monitor-button")];
  let polling = false;
  async function poll(): Promise<void> {
    polling = true;
    while (!panel.hidden && !document.hidden) {
      const server = await serverRows();
      const cells = [...replyRows(latest()), ...server].map(([name, value]) =>
        element("div", {}, [element("dt", {}, [name]), element("dd", {}, [value])]),
      );
      patch(panel, element("dl", {}, cells));
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
    polling = false;
  }
  toggle.onclick = () => {
    panel.hidden = !panel.hidden;
    toggle.ariaExpanded = String(!panel.hidden);
    if (!polling) poll();
  };
  document.addEventListener("visibilitychange", () => polling || poll());
}
