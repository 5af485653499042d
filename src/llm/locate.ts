// From what the user calls a model or a drafter to its files, downloading them if need be.

import { lstatSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { TransferError } from "../hub/http.ts";
import { fetchChecked, fetchHubModel, isPackFile, parseHubName } from "../hub/hub-model.ts";
import { locateModel, type Model, type ModelName } from "../hub/models.ts";
import { absentFiles, type SetupContext } from "../hub/provision.ts";
import { isCurrent } from "../hub/transformed.ts";
import { EngineError } from "../util/errors.ts";
import { isDirectory } from "../util/files.ts";
import { CONFIG_FILE, readConfig } from "../weights/config.ts";
import { defaultWeights, findPack, TARGET_REPOSITORY, TARGET_REVISION } from "../weights/reference.ts";

export interface Located {
  /** A folder or a file. */
  readonly path: string;
  /** What clients are told. */
  readonly name: string;
}

const exists = (path: string): boolean =>
  isDirectory(dirname(path)) && lstatSync(path, { throwIfNoEntry: false }) !== undefined;

function nameOf(path: string): string {
  const cached = /\/models--[^/]+--([^/]+)\/snapshots\/[^/]+$/.exec(path)?.[1];
  return cached ?? basename(path).replace(/\.gguf$/i, "");
}

/** A pinned model, without the files that the engine never reads. */
export function pinnedModel(name: ModelName, { env }: SetupContext): Model {
  const model = locateModel(name, env);
  return { ...model, files: model.files.filter(isPackFile) };
}

/** The downloaded pack is preferred to setup's transform of it, which has no vision tower. */
async function pinnedTarget(context: SetupContext): Promise<Located> {
  const model = pinnedModel("target", context);
  const name = basename(model.repository);
  const weights = resolve(defaultWeights(context.env));
  if (absentFiles(model).length > 0 && isCurrent(locateModel("target", context.env), weights)) {
    return { path: weights, name };
  }
  await fetchChecked(model, context).catch((error) => {
    if (!(error instanceof TransferError)) throw error;
    throw new TransferError(
      `${error.message}\nTo use a model that is on this machine, pass its folder or file as --model. ` +
        "`mlxfast synth` writes a random one.",
      error.facts,
    );
  });
  return { path: model.directory, name };
}

/** A path that exists wins over a hub name. `option` names the source of `text` in errors. */
export async function locate(
  option: string,
  text: string,
  context: SetupContext,
  vet?: (directory: string) => void,
): Promise<string> {
  if (exists(resolve(text))) return resolve(text);
  const name = parseHubName(text);
  if (!name || (/\.gguf$/i.test(text) && !name.file)) {
    throw new EngineError(
      "bad_argument",
      `There is no ${resolve(text)}. Give ${option} a folder, a .gguf file, or a hub name such as owner/name.`,
    );
  }
  try {
    return await fetchHubModel(name, context, vet);
  } catch (error) {
    if (!(error instanceof TransferError) || name.revision || name.file) throw error;
    throw new TransferError(`${error.message}\nIf a folder was meant: there is no ${resolve(text)}.`);
  }
}

/** Without a name, the pinned pack. */
export async function locateTarget(text: string | undefined, context: SetupContext): Promise<Located> {
  const pinnedNames = [TARGET_REPOSITORY, `${TARGET_REPOSITORY}@${TARGET_REVISION}`];
  if (text === undefined || (pinnedNames.includes(text) && !exists(resolve(text))))
    return pinnedTarget(context);
  const found = await locate("--model", text, context, readConfig);
  const isCacheEntry = !exists(join(found, CONFIG_FILE)) && isDirectory(join(found, "snapshots"));
  const path = isCacheEntry ? findPack(found) : found;
  return { path, name: nameOf(path) };
}
