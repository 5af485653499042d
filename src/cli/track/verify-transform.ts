import { defineCommand } from "citty";
import { trackReference } from "../../track/admin/ready.ts";
import { environment } from "../../util/environment.ts";
import { EngineError } from "../../util/errors.ts";
import { sortedJson } from "../../util/json-file.ts";
import { runWithProgress } from "../../util/progress.ts";
import { defaultWeights } from "../../weights/reference.ts";
import { DEFAULT_MAX_WEIGHTS_BYTES, verifyJob } from "../../weights/transform/verify.ts";

export default defineCommand({
  meta: {
    name: "verify-transform",
    description: "Redo the transform and check that a weights folder equals it",
  },
  args: {
    reference: {
      type: "string",
      valueHint: "PATH",
      description: "The checkpoint or GGUF (default: $MLXFAST_REFERENCE_DIR, else the Hugging Face cache)",
    },
    weights: {
      type: "string",
      valueHint: "DIR",
      description: "The folder to check (default: $MLXFAST_WEIGHTS_PATH, else weights)",
    },
    "tmp-parent": {
      type: "string",
      valueHint: "DIR",
      description: "Where to put the scratch copy (default: beside the weights)",
    },
    "max-bytes": {
      type: "string",
      valueHint: "N",
      description: "Size limit, or 0, none or unlimited (default: $MLXFAST_MAX_WEIGHTS_BYTES, else 25 GiB)",
    },
  },
  async run({ args }): Promise<void> {
    const maxBytes =
      args["max-bytes"] === undefined
        ? parseLimit(
            "MLXFAST_MAX_WEIGHTS_BYTES",
            environment.MLXFAST_MAX_WEIGHTS_BYTES || `${DEFAULT_MAX_WEIGHTS_BYTES}`,
          )
        : parseLimit("--max-bytes", args["max-bytes"]);
    const job = verifyJob({
      reference: args.reference ?? trackReference(environment),
      weights: args.weights ?? defaultWeights(environment),
      tmpParent: args["tmp-parent"],
      maxBytes,
    });
    const report = await runWithProgress("verify-transform", job);
    process.stdout.write(
      sortedJson({ ...report, ok: true, max_bytes: Number.isFinite(maxBytes) ? maxBytes : null }),
    );
  },
});

function parseLimit(source: string, text: string): number {
  const value = text.trim().toLowerCase();
  if (/^(0+|none|unlimited)$/.test(value)) return Number.POSITIVE_INFINITY;
  if (/^\d+$/.test(value)) return Number(value);
  throw new EngineError(
    "bad_argument",
    `${source} is "${text}". Give a whole number of bytes, or none for no limit.`,
  );
}
