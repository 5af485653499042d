// Waits for the machine to be idle and cool before a clock starts.

import { loadavg } from "node:os";
import { z } from "zod";
import type { Environment } from "../../util/environment.ts";
import { EngineError } from "../../util/errors.ts";
import { outputOf } from "../processes.ts";

const MAX_LOAD = 2;
const MAX_GPU_USE = 0.1;
const MAX_CELSIUS = 40;
const POLL_SECONDS = 15;
const PATIENCE_SECONDS = 900;

export interface GpuSample {
  readonly celsius: number;
  /** From 0 to 1, if the reader gives it. */
  readonly use?: number;
}

export interface Sensors {
  gpu(): GpuSample;
  /** Over one minute. */
  load(): number;
  sleep(seconds: number): Promise<unknown>;
}

export interface GateRecord {
  readonly gate: "quiescence" | "cool-down";
  readonly waited_seconds: number;
  readonly reading: string;
}

const Macmon = z.object({
  temp: z.object({ gpu_temp_avg: z.number() }),
  gpu_usage: z.tuple([z.number(), z.number()]).optional(),
});

function fail(message: string): never {
  throw new EngineError("device_failure", message);
}

export function findMacmon(env: Environment): string | undefined {
  return env.MLXFAST_MACMON_BIN || (Bun.which("macmon", { PATH: env.PATH ?? "" }) ?? undefined);
}

export function sampleMacmon(macmon: string): GpuSample {
  try {
    const { temp, gpu_usage } = Macmon.parse(JSON.parse(outputOf([macmon, "pipe", "-s1"]) ?? ""));
    return { celsius: temp.gpu_temp_avg, use: gpu_usage?.[1] };
  } catch {
    return fail(
      `\`${macmon} pipe -s1\` gave no GPU temperature. Install macmon again, or correct MLXFAST_MACMON_BIN.`,
    );
  }
}

function sampleCommand(command: string): GpuSample {
  const text = outputOf(["/bin/sh", "-c", command]);
  if (text && Number.isFinite(Number(text))) return { celsius: Number(text) };
  return fail(
    `MLXFAST_GPU_TEMP_CMD gave ${text ? `"${text}"` : "nothing"}. Make it print degrees Celsius alone.`,
  );
}

/** Undefined if nothing on this machine reads the GPU's temperature. */
export function findSensors(env: Environment): Sensors | undefined {
  const [command, macmon] = [env.MLXFAST_GPU_TEMP_CMD, findMacmon(env)];
  const gpu = command ? () => sampleCommand(command) : macmon && (() => sampleMacmon(macmon));
  return gpu ? { gpu, load: () => loadavg()[0], sleep: (seconds) => Bun.sleep(1000 * seconds) } : undefined;
}

/** Passes through both gates, or throws when one has stayed shut for too long. */
export async function settle(sensors: Sensors, say: (line: string) => void): Promise<GateRecord[]> {
  const wait = async (
    gate: GateRecord["gate"],
    goal: string,
    read: () => { open: boolean; reading: string },
  ): Promise<GateRecord> => {
    for (let waited = 0; ; waited += POLL_SECONDS) {
      const { open, reading } = read();
      if (open) return { gate, waited_seconds: waited, reading };
      if (waited >= PATIENCE_SECONDS) {
        fail(
          `The ${gate} gate wants ${goal}, but after ${waited} s it reads ${reading}. ` +
            "End other work, or set MLXFAST_LOCAL_COOL_GATE=0 for a local run.",
        );
      }
      say(`Waiting for ${goal}: ${reading}`);
      await sensors.sleep(POLL_SECONDS);
    }
  };
  const idle = await wait("quiescence", `a load under ${MAX_LOAD} and an idle GPU`, () => {
    const [load, { use }] = [sensors.load(), sensors.gpu()];
    const gpu = use === undefined ? "" : `, GPU ${Math.round(100 * use)}% busy`;
    return { open: load < MAX_LOAD && (use ?? 0) < MAX_GPU_USE, reading: `load ${load.toFixed(2)}${gpu}` };
  });
  const cool = await wait("cool-down", `the GPU at ${MAX_CELSIUS} C or less`, () => {
    const { celsius } = sensors.gpu();
    return { open: celsius <= MAX_CELSIUS, reading: `${celsius.toFixed(1)} C` };
  });
  return [idle, cool];
}

/** The gates of one run, and a record of each time that they opened. */
export class MachineGates {
  readonly records: GateRecord[] = [];
  private readonly sensors?: Sensors;

  constructor(
    env: Environment,
    wanted: boolean,
    private readonly say: (line: string) => void,
  ) {
    this.sensors = wanted ? findSensors(env) : undefined;
    if (wanted && !this.sensors) {
      say(
        "Nothing reads the GPU's temperature, so the clock will not wait for an idle, cool machine. Install macmon or set MLXFAST_GPU_TEMP_CMD.",
      );
    }
  }

  readonly settle = async (): Promise<void> => {
    if (this.sensors) this.records.push(...(await settle(this.sensors, this.say)));
  };
}
