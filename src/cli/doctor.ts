import { cpus, release, totalmem } from "node:os";
import { defineCommand } from "citty";
import { version } from "../../package.json";
import { type DeviceName, findLibrary } from "../backends/libraries.ts";
import { NativeDevice } from "../backends/library.ts";
import { type BackendOptions, openBackend } from "../backends/open.ts";
import { ALL_CHECKS, examine, QUICK_CHECKS } from "../conformance/self-test.ts";
import { EngineError } from "../errors.ts";
import { PRECISIONS } from "../graph/tensor.ts";
import { deviceArgs, deviceOptions } from "./device-options.ts";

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
    quick: { type: "boolean", description: "Leave out the checks at the real model's widths" },
  },
  run({ args }): void {
    const chosen = deviceOptions(args, "exact");
    const checks = args.quick ? QUICK_CHECKS : ALL_CHECKS;
    const precisions = args.precision === undefined ? PRECISIONS : [chosen.precision];
    describeMachine();
    let device: DeviceName | undefined;
    let failed = 0;
    for (const precision of precisions) {
      using backend = openBackend({
        ...chosen,
        backend: device ?? chosen.backend,
        precision,
        selfTest: false,
        onPassedOver: (name, reason) => say(`Passed over ${name}: ${reason}`),
      });
      if (!device) describeDevice(backend.name as DeviceName, chosen);
      device = backend.name as DeviceName;
      say(`\nAt ${precision} precision`);
      for (const entry of checks) {
        const { name, passed, detail } = examine(entry, backend);
        say(`  ${passed ? "ok  " : "FAIL"} ${name}: ${detail}`);
        if (!passed) failed++;
      }
    }
    const total = checks.length * precisions.length;
    if (failed > 0) {
      const remedy = "Do not trust this device's output: use another --backend, and file this report.";
      throw new EngineError("device_failure", `${failed} of ${total} checks failed on ${device}. ${remedy}`);
    }
    say(`\nAll ${total} checks passed on ${device}.`);
  },
});
