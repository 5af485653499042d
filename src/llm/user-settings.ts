// What the user has chosen for every run, in `$XDG_CONFIG_HOME/mlxfast/settings.json`.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import type { Environment } from "../util/environment.ts";
import { refuseNewer } from "../util/format-version.ts";
import { checkJson, readJsonFile, sortedJson } from "../util/json-file.ts";
import { replaceFile } from "../util/replace-file.ts";
import { expandHome } from "../weights/hub-cache.ts";

export const SETTINGS_VERSION = 1;

const Settings = z.looseObject({ version: z.literal(SETTINGS_VERSION), model: z.string().min(1).optional() });

export function settingsPath(env: Environment): string {
  return expandHome(env, join(env.XDG_CONFIG_HOME || "~/.config", "mlxfast/settings.json"));
}

function readSettings(path: string): z.infer<typeof Settings> {
  if (!existsSync(path)) return { version: SETTINGS_VERSION };
  const json = readJsonFile(path, z.looseObject({}), "bad_argument");
  refuseNewer(path, json.version, SETTINGS_VERSION, "bad_argument");
  return checkJson(json, path, Settings, "bad_argument");
}

/** The model that the user has made the default, and the place that says so. */
export function modelSetting(env: Environment): { model: string; source: string } | undefined {
  if (env.MLXFAST_MODEL) return { model: env.MLXFAST_MODEL, source: "MLXFAST_MODEL" };
  const source = settingsPath(env);
  const { model } = readSettings(source);
  return model === undefined ? undefined : { model, source };
}

/** Keeps the file's other keys. One that does not parse is refused. */
export function storeModelSetting(env: Environment, model: string | undefined): void {
  const path = settingsPath(env);
  replaceFile(path, sortedJson({ ...readSettings(path), model }), {
    name: "a settings file",
    ours: () => true,
  });
}
