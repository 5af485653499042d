import { defineCommand } from "citty";
import { trackReference } from "../../track/admin/ready.ts";
import { environment } from "../../util/environment.ts";
import { runWithProgress } from "../../util/progress.ts";
import { defaultWeights } from "../../weights/reference.ts";
import { transformJob } from "../../weights/transform/transform.ts";

export default defineCommand({
  meta: {
    name: "transform",
    description: "Check a downloaded checkpoint or GGUF and copy its text model into a weights folder",
  },
  args: {
    reference: {
      type: "string",
      valueHint: "PATH",
      description: "The checkpoint or GGUF (default: $MLXFAST_REFERENCE_DIR, else the Hugging Face cache)",
    },
    output: {
      type: "string",
      valueHint: "DIR",
      description: "The folder to write (default: $MLXFAST_WEIGHTS_PATH, else weights)",
    },
  },
  async run({ args }): Promise<void> {
    const reference = args.reference ?? trackReference(environment);
    const output = args.output ?? defaultWeights(environment);
    const report = await runWithProgress("transform", transformJob({ reference, output }));
    process.stdout.write(
      `reference: ${report.reference}\n` +
        `output: ${report.output}\n` +
        `dense tensors: ${report.tensors} across ${report.shards} shard(s)\n` +
        `config: ${report.config}\n` +
        `index: ${report.index}\n`,
    );
  },
});
