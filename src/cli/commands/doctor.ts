import { cpus, release, totalmem } from "node:os";
import { defineCommand } from "citty";
import { version } from "../../../package.json";
import { type DeviceName, findLibrary } from "../../backends/libraries.ts";
import { NativeDevice } from "../../backends/library.ts";
import { type BackendOptions, openBackend } from "../../backends/open.ts";
import type { Backend } from "../../graph/backend.ts";
import type { Case } from "../../graph/conformance/case.ts";
import { layoutCases } from "../../graph/conformance/linear.ts";
import { ALL_CHECKS, examine } from "../../graph/conformance/self-test.ts";
import { PRECISIONS, type WeightLayout } from "../../graph/tensor.ts";
import { EngineError } from "../../util/errors.ts";
import { deviceArgs, deviceOptions } from "../device-options.ts";
import { layoutArgs, layoutOptions } from "../layout-options.ts";

function say(line: string): void {
  process.stdout.write(`${line}\n`);
}

function describeMachine(): void {
  const memory = `${(totalmem() / 2 ** 30).toFixed(0)} GiB`;
  say(`mlxfast ${version}, Bun ${Bun.version}, ${process.platform} ${release()} ${process.arch}`);
  say(`${cpus()[0]?.model ?? "Unknown CPU"}, ${cpus().length} cores, ${memory}`);
}

/** Opening a library builds all of its pipelines. */
function describeDevice(device: DeviceName, { threads = 0 }: BackendOptions): void {
  const path = findLibrary(device);
  using native = new NativeDevice(path, threads, "");
  say(`\nBack end ${device}, from ${path}`);
  for (const [key, value] of Object.entries(native.facts())) {
    const text = Array.isArray(value) ? [`${value.length}`, ...value].join("\n    ") : JSON.stringify(value);
    say(`  ${key}: ${text}`);
  }
}

export default defineCommand({
  meta: { name: "doctor", description: "Check this machine's kernels, and print a report for a bug ticket" },
  args: {
    ...deviceArgs,
    precision: { ...deviceArgs.precision, description: "The precision to check (default: both)" },
    "kv-bits": { ...layoutArgs["kv-bits"], description: "The KV cache to check (default: both)" },
    weights: { ...layoutArgs.weights, description: "The layout of weights to check (default: both)" },
    quick: { type: "boolean", description: "Leave out the checks at the real model's widths" },
  },
  run({ args }): void {
    const chosen = deviceOptions(args, "exact");
    const named = layoutOptions(args);
    const precisions = args.precision === undefined ? PRECISIONS : [chosen.precision];
    const wanted = ({ large, kvBits }: Case): boolean =>
      !(args.quick && large) && !(kvBits && args["kv-bits"] && kvBits !== named.kvBits);
    describeMachine();
    let device: DeviceName | undefined;
    let [total, failed] = [0, 0];
    const check = (title: string, checks: readonly Case[], backend: Backend): void => {
      say(`\n${title}`);
      for (const entry of checks.filter(wanted)) {
        const { name, passed, detail } = examine(entry, backend);
        say(`  ${passed ? "ok  " : "FAIL"} ${name}: ${detail}`);
        total++;
        if (!passed) failed++;
      }
    };
    for (const precision of precisions) {
      const open = (weights: WeightLayout) =>
        openBackend({
          ...chosen,
          backend: device ?? chosen.backend,
          precision,
          weights,
          selfTest: false,
          onPassedOver: (name, reason) => say(`Passed over ${name}: ${reason}`),
        });
      using twoBit = open("2bit");
      if (!device) describeDevice(twoBit.name as DeviceName, chosen);
      device = twoBit.name as DeviceName;
      const title = `At ${precision} precision`;
      if (named.weights === "2bit") check(title, [...ALL_CHECKS, ...twoBit.ownChecks], twoBit);
      if (args.weights && named.weights === "2bit") continue;
      using trits = open("trits");
      const whole = args.weights ? [...ALL_CHECKS, ...trits.ownChecks] : [];
      check(`${title}, weights as trits`, [...whole, ...layoutCases(() => twoBit)], trits);
    }
    if (failed > 0) {
      const remedy = "Do not trust this device's output: use another --backend, and file this report.";
      throw new EngineError("device_failure", `${failed} of ${total} checks failed on ${device}. ${remedy}`);
    }
    say(`\nAll ${total} checks passed on ${device}.`);
  },
});
