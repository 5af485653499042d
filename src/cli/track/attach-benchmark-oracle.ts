import { defineCommand } from "citty";
import { z } from "zod";
import { GOLDEN_FILE, writeGolden } from "../../track/admin/golden-file.ts";
import { currentTrack } from "../../track/admin/ready.ts";
import { goldenRules, readGolden, windowTokens } from "../../track/golden.ts";
import { environment } from "../../util/environment.ts";
import { EngineError, refuseArgument } from "../../util/errors.ts";
import { isSameFile } from "../../util/files.ts";
import { readJsonFile } from "../../util/json-file.ts";
import { isOurs } from "../../util/replace-file.ts";

const Named = z.object({ model_provenance: z.object({ repository: z.string(), revision: z.string() }) });

export default defineCommand({
  meta: {
    name: "attach-benchmark-oracle",
    description: "Give a golden the benchmark block that a paired run needs, from its first case",
  },
  args: {
    golden: {
      type: "string",
      valueHint: "FILE",
      description: "The golden (default: $MLXFAST_CORRECTNESS_GOLDEN_PATH)",
    },
    output: {
      type: "string",
      valueHint: "FILE",
      description: "The file to write (default: the golden itself)",
    },
  },
  run({ args }): void {
    const path = args.golden ?? environment.MLXFAST_CORRECTNESS_GOLDEN_PATH;
    if (!path) {
      throw new EngineError(
        "bad_argument",
        "No golden is named. Pass --golden or set MLXFAST_CORRECTNESS_GOLDEN_PATH.",
      );
    }
    // Whether the golden is for the right model is for the run that uses it to say.
    const provenances = [readJsonFile(path, Named, "bad_golden").model_provenance];
    const rules = { ...goldenRules(currentTrack(), "local-iterate"), provenances };
    const { golden } = readGolden(path, rules);
    const output = args.output ?? path;
    const benchmark = windowTokens({ ...golden, benchmark: undefined });
    const inPlace = isSameFile(path, output);
    if (inPlace && golden.benchmark && !Bun.deepEquals(golden.benchmark, benchmark)) {
      refuseArgument(
        `${path} already has another benchmark block, which would be lost. Remove that block, or pass --output.`,
      );
    }
    // Adding to a golden loses nothing of it, whoever recorded it, and does not make it ours.
    const kind = inPlace && !isOurs(path, GOLDEN_FILE) ? { name: "a golden", ours: () => true } : GOLDEN_FILE;
    const pin = writeGolden(output, { ...golden, benchmark }, rules, kind);
    process.stdout.write(`golden: ${output}\nsha256: ${pin.sha256}\nbytes: ${pin.bytes}\n`);
  },
});
