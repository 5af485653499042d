// Settles what the user left open: the drafter, whether there is room for images, and the memory plan.

import { drafterShapeOf, type ModelShape } from "../engine/memory/footprint.ts";
import { type Demand, type MemoryPlan, planMemory, SHORT_CONTEXT } from "../engine/memory/plan.ts";
import { TransferError } from "../hub/http.ts";
import { checkReachable, fetchChecked } from "../hub/hub-model.ts";
import type { ModelName } from "../hub/models.ts";
import { totalBytes } from "../hub/pins.ts";
import { absentFiles, type SetupContext } from "../hub/provision.ts";
import { LOOKUP_DEPTH } from "../model/drafters/lookup.ts";
import { GEOMETRIES } from "../synthetic/sizes.ts";
import { EngineError, refuseArgument } from "../util/errors.ts";
import { formatBytes } from "../util/files.ts";
import { findOwnDrafter, openDrafter } from "../weights/drafters/open.ts";
import { type DrafterMode, MAX_DEPTH } from "../weights/drafters/types.ts";
import type { Checkpoint } from "../weights/types.ts";
import type { OpenedDevice } from "./loading.ts";
import { locate, pinnedModel } from "./locate.ts";
import { layoutOf, type ModelOptions } from "./options.ts";

type PinnedMode = Exclude<ModelName, "target">;

export interface Choice {
  readonly drafter?: { readonly path: string; readonly mode: DrafterMode };
  readonly maxTentative: number;
  readonly vision: boolean;
  readonly plan: MemoryPlan;
}

export interface Situation {
  /** What `pack` was opened from. */
  readonly path: string;
  readonly pack: Checkpoint;
  readonly device: OpenedDevice;
  readonly demand: Demand;
  readonly options: ModelOptions;
  readonly context: SetupContext;
}

function reasonOf(error: unknown): string {
  if (error instanceof EngineError) return error.message;
  throw error;
}

/** The pinned drafters were trained for the real model. Random weights of its shape would load them too. */
function suitsPinnedDrafters({ synthetic, geometry }: Checkpoint): boolean {
  const shapeOf = ({ vocab, hidden, intermediate, layers }: Checkpoint["geometry"]) => [
    vocab,
    hidden,
    intermediate,
    layers,
  ];
  return !synthetic && Bun.deepEquals(shapeOf(geometry), shapeOf(GEOMETRIES["27b"]));
}

class Chooser {
  private readonly model: ModelShape;
  private unreachable = false;

  constructor(private readonly situation: Situation) {
    const { pack, device, options } = situation;
    const text = { geometry: pack.geometry, prefillRows: device.prefillRows, layout: layoutOf(options) };
    this.model = { ...text, vision: this.visionFor(text) };
  }

  async choose(): Promise<Choice> {
    const { path, options, context } = this.situation;
    const { drafter = "auto" } = options;
    if (drafter === "auto") return this.automatic();
    if (drafter === "none" && options.depth)
      refuseArgument("With --drafter none there are no drafts. Leave out --depth.");
    if (drafter === "none") return this.without(0);
    if (drafter === "lookup") return this.without();
    if (drafter === "dflash") return this.with(await this.pinned(drafter));
    if (drafter === "mtp") return this.with(findOwnDrafter(path) ?? (await this.pinned(drafter)));
    return this.with(await locate("--drafter", drafter, context));
  }

  private plan(shape: ModelShape): MemoryPlan {
    return planMemory(shape, this.situation.device, this.situation.demand);
  }

  private visionFor(text: ModelShape): ModelShape["vision"] {
    const { pack, options, context } = this.situation;
    if (options.textOnly) return undefined;
    const plain = this.plan(text);
    let reason = "The vision tower does not fit beside the context. A short --context may make room.";
    try {
      const vision = pack.vision?.().geometry;
      if (this.plan({ ...text, vision }).context >= Math.min(SHORT_CONTEXT, plain.context)) return vision;
    } catch (error) {
      const { code } = error as EngineError;
      if (code !== "out_of_memory" && code !== "context_too_large") reason = reasonOf(error);
    }
    context.say(`Images are off. ${reason}`);
  }

  private without(
    maxTentative = Math.min(this.situation.options.depth ?? LOOKUP_DEPTH, LOOKUP_DEPTH),
  ): Choice {
    return { maxTentative, vision: !!this.model.vision, plan: this.plan({ ...this.model, maxTentative }) };
  }

  private with(path: string): Choice {
    const { pack, options } = this.situation;
    using opened = openDrafter(path, pack.geometry);
    const { mode } = opened;
    const { depth = 1, drafterBits } = options;
    if (depth > MAX_DEPTH[mode])
      refuseArgument(`The ${mode} drafter takes a --depth of 1 to ${MAX_DEPTH[mode]}.`);
    const plan = this.plan({ ...this.model, drafter: drafterShapeOf(opened, pack.geometry), drafterBits });
    return { drafter: { path, mode }, maxTentative: MAX_DEPTH[mode], vision: !!this.model.vision, plan };
  }

  private async pinned(mode: PinnedMode): Promise<string> {
    const { pack, context } = this.situation;
    if (!suitsPinnedDrafters(pack)) {
      refuseArgument(
        `The pinned ${mode} drafter is for Ternary Bonsai 2 27B. Name one for this model: --drafter PATH.`,
      );
    }
    const model = pinnedModel(mode, context);
    await fetchChecked(model, context);
    return model.directory;
  }

  /** Like `pinned`, but nothing is downloaded that would then be passed over. */
  private async pinnedIfUseful(mode: PinnedMode): Promise<string> {
    const { device, demand, context } = this.situation;
    if (mode === "dflash" && device.backend === "cpu")
      refuseArgument("On a CPU its wide rounds cost more than they save.");
    const model = pinnedModel(mode, context);
    if (absentFiles(model).length > 0) {
      if (this.unreachable) refuseArgument("It has not been downloaded.");
      const rest = { ...device, freeBytes: device.freeBytes - totalBytes(model.files) };
      this.checkRoom(mode, planMemory(this.model, rest, demand));
      await checkReachable(model, context).catch((error) => {
        this.unreachable = error instanceof TransferError && error.facts.unanswered === true;
        throw error;
      });
      context.say(`Fetching ${model.label}, once. To go without, pass --drafter lookup.`);
    }
    return this.pinned(mode);
  }

  /** Re-quantising DFlash 2 adds many seconds to each start, so `auto` would rather take an MTP head. */
  private checkRoom(mode: DrafterMode, { roomy, context, drafterBits }: MemoryPlan): void {
    const { device, options } = this.situation;
    if (mode === "mtp" ? roomy || context >= SHORT_CONTEXT : roomy && drafterBits === options.drafterBits)
      return;
    refuseArgument(
      `It leaves too little of ${formatBytes(device.freeBytes)} for the context. --drafter ${mode} insists on it.`,
    );
  }

  private async automatic(): Promise<Choice> {
    const { path, pack, context } = this.situation;
    const fallback = this.without();
    const candidates: [string, () => string | undefined | Promise<string>][] = [
      ["the model's own MTP head", () => findOwnDrafter(path)],
    ];
    if (suitsPinnedDrafters(pack)) {
      candidates.push(["DFlash 2", () => this.pinnedIfUseful("dflash")]);
      candidates.push(["the pinned MTP head", () => this.pinnedIfUseful("mtp")]);
    }
    for (const [name, find] of candidates) {
      try {
        const found = await find();
        const choice = found === undefined ? undefined : this.with(found);
        if (!choice?.drafter) continue;
        this.checkRoom(choice.drafter.mode, choice.plan);
        return choice;
      } catch (error) {
        const { code } = error as EngineError;
        const tooLarge = code === "out_of_memory" || code === "context_too_large";
        context.say(`Passed over ${name}: ${tooLarge ? "It does not fit in memory." : reasonOf(error)}`);
      }
    }
    if (candidates.length === 1) context.say("Passed over the pinned drafters: They are for another model.");
    return fallback;
  }
}

/** A drafter that was named and cannot be used is an error. `auto` says why it passes one over. */
export function choose(situation: Situation): Promise<Choice> {
  return new Chooser(situation).choose();
}
