// What was typed into earlier chats, for the up arrow.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import type { Environment } from "../../util/environment.ts";
import { EngineError } from "../../util/errors.ts";
import { refuseNewer } from "../../util/format-version.ts";
import { checkJson, readJsonFile } from "../../util/json-file.ts";
import { replaceFile } from "../../util/replace-file.ts";
import { expandHome } from "../../weights/hub-cache.ts";

const HISTORY_VERSION = 1;
/** As many as the editor recalls. */
const MAX_ENTRIES = 100;
/** A longer paste would slow every later message, and it is in its chat's file. */
const MAX_ENTRY_LENGTH = 100_000;
export const OWNER_ONLY = 0o600;

const HistoryFile = z.object({ version: z.literal(HISTORY_VERSION), entries: z.array(z.string()) });

export function stateFolder(env: Environment): string {
  return expandHome(env, join(env.XDG_STATE_HOME || "~/.local/state", "mlxfast"));
}

/** A file that cannot be read or written is no reason to refuse a chat. It gets one warning, and is left alone. */
export class History {
  private readonly path: string;

  constructor(
    folder: string,
    private recording: boolean,
    private readonly warn: (text: string) => void,
  ) {
    this.path = join(folder, "history.json");
  }

  /** The oldest first. */
  entries(): string[] {
    return this.attempt(() => this.read()) ?? [];
  }

  /** Reads the file again first, since another chat may have added to it. */
  add(entry: string): void {
    if (!this.recording || !entry.trim() || entry.length > MAX_ENTRY_LENGTH) return;
    this.attempt(() => {
      const entries = [...this.read().filter((earlier) => earlier !== entry), entry].slice(-MAX_ENTRIES);
      const content = JSON.stringify({ version: HISTORY_VERSION, entries });
      replaceFile(this.path, content, { name: "a history", ours: () => true }, { mode: OWNER_ONLY });
    });
  }

  private read(): string[] {
    if (!existsSync(this.path)) return [];
    const json = readJsonFile(this.path, z.looseObject({}), "bad_argument");
    refuseNewer(this.path, json.version, HISTORY_VERSION, "bad_argument");
    return checkJson(json, this.path, HistoryFile, "bad_argument").entries;
  }

  private attempt<T>(work: () => T): T | undefined {
    try {
      return work();
    } catch (error) {
      if (!(error instanceof EngineError)) throw error;
      this.recording = false;
      this.warn(`What you type will not be kept for the up arrow. ${error.message}`);
    }
  }
}
