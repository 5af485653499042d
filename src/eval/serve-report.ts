import { layoutNote } from "../engine/memory/layout.ts";
import type { Served, Workload } from "./serve-bench.ts";
import { type Setting, table } from "./speed-report.ts";

/** Also the JSON form. `version` changes when a key's meaning does. */
export interface ServeReport extends Served, Setting {
  readonly version: 1;
  /** Of the server. `direct` is undrafted either way. */
  readonly drafter: string;
  readonly workload: Workload;
  /** The engine's decode rates with no server, as `mlxfast bench` measures them. */
  readonly direct: readonly { readonly streams: number; readonly tokensPerSecond: number }[];
  /** From starting the process to the first token. */
  readonly startSeconds: { readonly serve: number; readonly generate: number };
}

const rate = (value: number | undefined): string => value?.toFixed(1) ?? "-";
const yes = (value: boolean): string => (value ? "yes" : "NO");

function ratio(
  value: number | undefined,
  base: number | undefined,
  format: (ratio: number) => string,
): string {
  return value && base ? format(value / base) : "-";
}

export function formatServeReport(report: ServeReport): string {
  const { workload, batches, followUp, tools, startSeconds } = report;
  const alone = batches.find(({ streams }) => streams === 1)?.tokensPerSecond;
  const percent = (share: number): string => `${(100 * share).toFixed(1)}%`;
  const rows = batches.map(
    ({ streams, tokensPerSecond: total, overallTokensPerSecond, medianFirstTokenMs }) => {
      const direct = report.direct.find((run) => run.streams === streams)?.tokensPerSecond;
      return [
        String(streams),
        rate(total),
        rate(total && total / streams),
        ratio(total, alone, (times) => `${times.toFixed(2)}x`),
        rate(direct),
        ratio(total, direct, percent),
        rate(overallTokensPerSecond),
        medianFirstTokenMs.toFixed(0),
      ];
    },
  );
  const totals = batches.flatMap(({ tokensPerSecond }) => tokensPerSecond ?? []);
  const heads = [
    "Streams",
    "tok/s",
    "each",
    "of one",
    "direct",
    "of direct",
    "with prompts",
    "first token, ms",
  ];
  return [
    `${report.model}${report.synthetic ? " (synthetic weights)" : ""} on ${report.backend}, ${report.device}`,
    `${report.precision} precision${layoutNote(report)}, drafter ${report.drafter}, prompts of ${workload.promptTokens} tokens, replies of ${workload.tokens}`,
    "",
    ...table([heads, ...rows]),
    ...(totals.length < batches.length
      ? ["Where there is no rate, some replies ended before the last began. Raise --tokens."]
      : []),
    "",
    `The total never falls as streams are added: ${yes(totals.every((total, i) => total >= (totals[i - 1] ?? 0)))}`,
    `A follow-up of ${followUp.promptTokens} tokens, ${followUp.cachedTokens} cached, starts in ${followUp.firstTokenMs.toFixed(0)} ms`,
    ...tools.map(
      (run) =>
        `With ${run.tools} tools, in a prompt of ${run.promptTokens} tokens: ${rate(run.tokensPerSecond)} tok/s`,
    ),
    `A short answer overtakes a long one: ${yes(report.shortOvertakesLong)}`,
    `A greedy request gives the same text alone and among seven others: ${yes(report.sameTextInCrowd)}`,
    `Start to first token: ${startSeconds.serve.toFixed(2)} s for serve, ${startSeconds.generate.toFixed(2)} s for generate`,
    "",
  ].join("\n");
}
