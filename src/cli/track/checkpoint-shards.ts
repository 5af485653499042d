import { defineCommand } from "citty";
import { readIndex } from "../../weights/safetensors/shards.ts";

export default defineCommand({
  meta: { name: "checkpoint-shards", description: "List the files that a safetensors index names" },
  args: {
    index: {
      type: "string",
      valueHint: "FILE",
      required: true,
      description: "A model.safetensors.index.json",
    },
  },
  run({ args }): void {
    const shards = new Set(Object.values(readIndex(args.index)));
    process.stdout.write(`${[...shards].sort().join("\n")}\n`);
  },
});
