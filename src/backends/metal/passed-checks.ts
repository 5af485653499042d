// The checks that this GPU has passed with this release and system, kept so that the next run starts sooner.
// The file is a cache: where it cannot be read or written, as in the ranked sandbox, the checks just run again.

import { z } from "zod";
import { version } from "../../../package.json";
import { EngineError } from "../../util/errors.ts";
import { isJsonOf, readJsonFile, sortedJson } from "../../util/json-file.ts";
import { type FileKind, isOurs, replaceFile } from "../../util/replace-file.ts";
import { type Tuned, tuningPath } from "./tuning-file.ts";

const FORMAT = "mlxfast-metal-checks";

const Contents = z.object({
  format: z.literal(FORMAT),
  version: z.literal(1),
  checked: z.string(),
  passed: z.array(z.string()),
});

const CHECKS_FILE: FileKind = { name: "a list of checks", ours: (content) => isJsonOf(Contents, content) };

export class PassedChecks {
  private readonly path: string;
  /** A pass holds only while all of this stays the same. macOS's build is part of `system`. */
  private readonly checked: string;
  private readonly passed: Set<string>;

  constructor(device: Tuned) {
    this.path = `${tuningPath(device)}.checks`;
    this.checked = `mlxfast ${version}, kernels ${device.sourceHash}, ${device.name}, ${device.system}`;
    this.passed = new Set(this.read());
  }

  has(what: string): boolean {
    return this.passed.has(what);
  }

  add(what: string): void {
    this.passed.add(what);
    const contents = { format: FORMAT, version: 1, checked: this.checked, passed: [...this.passed] };
    try {
      replaceFile(this.path, sortedJson(contents), CHECKS_FILE);
    } catch (error) {
      if (!(error instanceof EngineError)) throw error;
    }
  }

  private read(): string[] {
    try {
      if (!isOurs(this.path, CHECKS_FILE)) return [];
      const { checked, passed } = readJsonFile(this.path, Contents, "bad_argument");
      return checked === this.checked ? passed : [];
    } catch {
      return [];
    }
  }
}
