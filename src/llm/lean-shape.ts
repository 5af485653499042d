// Fits a model to a GPU that is small for it, by whichever savings the user left open.

import type { ModelShape } from "../engine/memory/footprint.ts";
import { type Demand, planMemory } from "../engine/memory/plan.ts";
import { EngineError } from "../util/errors.ts";
import type { ModelConfig } from "../weights/types.ts";
import type { OpenedDevice } from "./loading.ts";
import { layoutOf, type ModelOptions } from "./options.ts";

/** Savings are made until this context fits, which the 27B reaches within 8 GB. */
export const WANTED_CONTEXT = 24576;
/** A small GPU is busy enough with chunks of this size, which need less working memory. */
const SHORT_CHUNK_ROWS = 256;

export interface Fitting {
  readonly device: OpenedDevice;
  readonly demand: Demand;
  readonly options: ModelOptions;
}

/** The cheapest saving first. 8-bit KV is lossy, so `exact` never gets it unasked, and trits decode more slowly. */
function smallerShapes(standard: ModelShape, { device, options }: Fitting): ModelShape[] {
  const compact = {
    ...standard,
    prefillRows: Math.min(device.prefillRows, SHORT_CHUNK_ROWS),
    hostSnapshots: true,
  };
  const narrow = device.precision === "exact" ? undefined : 8;
  const packed = standard.config.format === "half" ? undefined : "trits";
  return ([undefined, packed] as const).flatMap((weights) =>
    ([undefined, narrow] as const).map((kvBits) => ({
      ...compact,
      layout: layoutOf({ weights: options.weights ?? weights, kvBits: options.kvBits ?? kvBits }),
    })),
  );
}

/** The model with no drafter and no images: as asked for if that leaves room, or else with the fewest savings that do. */
export function leanShape(config: ModelConfig, maxTentative: number, fitting: Fitting): ModelShape {
  const { device, demand, options } = fitting;
  const { prefillRows, settling } = device;
  const standard = { config, prefillRows, settling, layout: layoutOf(options), maxTentative };
  if (device.shared) return standard;
  const context = demand.context && Math.min(demand.context, WANTED_CONTEXT);
  const hasRoom = (shape: ModelShape): boolean => {
    try {
      const wanted = context ?? Math.min(WANTED_CONTEXT, config.maxPositions);
      return planMemory(shape, device, { ...demand, context }).context >= wanted;
    } catch (error) {
      if (error instanceof EngineError) return false;
      throw error;
    }
  };
  const shapes = [standard, ...smallerShapes(standard, fitting)];
  return shapes.find(hasRoom) ?? shapes[shapes.length - 1];
}
