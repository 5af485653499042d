import { lstatSync } from "node:fs";
import { dirname, join } from "node:path";
import { z } from "zod";
import { EngineError } from "../errors.ts";
import { CONFIG_FILE } from "./config.ts";
import { DFLASH_ARCHITECTURE, isDflashConfig, type Json, MTP_MODEL_TYPE } from "./drafter-config.ts";
import { MTP_PREFIX } from "./drafter-tensors.ts";
import type { DrafterMode } from "./drafter-types.ts";
import { isDirectory } from "./files.ts";
import { quote, readJsonFile } from "./json-file.ts";
import { SafetensorsFile } from "./safetensors.ts";
import { openShards, type Shards } from "./shards.ts";

/** Where a pack keeps an MTP head of its own. */
export const OWN_DRAFTER_FILE = "mtp/mtp.safetensors";

/** Files that hold an MTP head and nothing else. Their geometry is the target's. */
const LONE_HEADS = ["model_mtp.safetensors", "mtp.safetensors", OWN_DRAFTER_FILE];

const REMEDY = "Name the folder of an MTP head or a DFlash 2 drafter.";

export interface DrafterLocation {
  readonly mode: DrafterMode;
  readonly directory: string;
  readonly config?: { readonly path: string; readonly json: Json };
  /** Opens the files that hold the drafter's tensors. */
  open(): Shards;
}

/** The folder of a pack's own MTP head, if it has one. */
export function findOwnDrafter(packDirectory: string): string | undefined {
  const path = join(packDirectory, OWN_DRAFTER_FILE);
  return isPresent(path) ? dirname(path) : undefined;
}

/** Tells which kind of drafter a folder holds, and in which files. `path` may also be a lone head's file. */
export function locateDrafter(path: string): DrafterLocation {
  if (!isDirectory(path)) return locateFile(path);
  const configPath = join(path, CONFIG_FILE);
  const json = isPresent(configPath)
    ? readJsonFile(configPath, z.looseObject({}), "bad_checkpoint")
    : undefined;
  const described = { directory: path, config: json && { path: configPath, json } };
  if (json && isDflashConfig(json)) return { ...described, mode: "dflash", open: () => openShards(path) };

  const lone = LONE_HEADS.map((name) => join(path, name)).find(isPresent);
  if (lone !== undefined) return loneHead(lone);
  if (!json) {
    const names = [CONFIG_FILE, ...LONE_HEADS].join(", ");
    throw new EngineError("bad_checkpoint", `${path} holds none of ${names}. ${REMEDY}`);
  }
  if (json.model_type === MTP_MODEL_TYPE) return { ...described, mode: "mtp", open: () => openShards(path) };
  const refusal = new EngineError(
    "unsupported_model",
    `${path} holds no drafter: its model_type is ${quote(json.model_type)} and not "${MTP_MODEL_TYPE}", its ` +
      `architectures lack "${DFLASH_ARCHITECTURE}", and no tensor's name has the prefix "mtp.". ${REMEDY}`,
  );
  return { ...described, mode: "mtp", open: () => openBuiltInHead(path, refusal) };
}

function locateFile(path: string): DrafterLocation {
  if (!isPresent(path)) throw new EngineError("bad_checkpoint", `There is no folder ${path}. ${REMEDY}`);
  return loneHead(path);
}

function loneHead(path: string): DrafterLocation {
  const open = (): Shards => {
    const file = new SafetensorsFile(path);
    return { files: [file], tensors: file.tensors, [Symbol.dispose]: () => file[Symbol.dispose]() };
  };
  return { mode: "mtp", directory: dirname(path), open };
}

function openBuiltInHead(directory: string, refusal: EngineError): Shards {
  const shards = openShards(directory, (name) => MTP_PREFIX.test(name));
  if (shards.tensors.size > 0) return shards;
  shards[Symbol.dispose]();
  throw refusal;
}

/** A dangling link counts, so that opening it says what is wrong. */
function isPresent(path: string): boolean {
  return isDirectory(dirname(path)) && lstatSync(path, { throwIfNoEntry: false }) !== undefined;
}
